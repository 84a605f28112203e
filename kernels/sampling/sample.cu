// Samples one token for each row of logits. It scans the row once, and then draws from the summary.
#include "sampling/batch.cuh"
#include "sampling/sampler.cuh"

struct SampleArgs {
  int logprobs_mode, top_count;
  i64 invalid_token;
  Batch batch;
  IntParam seed, step;
  Numbering stream;
  u32 first_stream;  // not 0 if this launch has only the later rows of a batch
  Array tokens, status, logprobs, ranks, top_tokens, top_logprobs;  // all but tokens are optional
};

// Where a row's results go. Computing these addresses after the draw would add to its latency.
struct OutputPointers {
  i64* token;
  int* status;  // null if no status is wanted
  RowIndex row;
};

// Fills in the block's SampleJob and OutputPointers. One thread calls this. If it were not inlined,
// it would read `args` by a chain of loads from global memory.
__device__ __forceinline__ void prepare_job(const SampleArgs& args, RowIndex row, Filters filters) {
  const Noise noise{.seed = row_value(args.seed, row),
                    .step = row_value(args.step, row),
                    .stream = args.first_stream + args.stream.of(row)};
  if (args.step.rows.kind == 'i' && i64(noise.step) < 0) filters.valid = false;
  shared<OutputPointers>() = {.token = &args.tokens.at<i64>(row),
                              .status = args.status.data ? &args.status.at<int>(row) : nullptr,
                              .row = row};
  shared<SampleJob>() = {.filters = filters,
                         .noise = noise,
                         .logprobs = args.logprobs_mode,
                         .top_logprobs = args.top_count,
                         .rank = args.ranks.data != nullptr,
                         .peaks_are_upper_bounds = false};
}

template <class R>
__device__ __forceinline__ void write_results(const SampleArgs& args, DrawResult drawn) {
  const OutputPointers& to = shared<OutputPointers>();
  if (threadIdx.x == 0) {
    *to.token = drawn.status() ? args.invalid_token : drawn.token();
    if (to.status) *to.status = drawn.status();
  }
  if (!args.logprobs_mode || warp() > args.top_count / 32) return;
  write_logprobs<R>(
      shared<SampleJob>(), drawn,
      [&](float logprob) {
        args.logprobs.at<float>(to.row) = logprob;
        if (args.ranks.data) args.ranks.at<int>(to.row) = drawn.rank();
      },
      [&](int index, int token, float logprob) {
        args.top_tokens.at<i64>(to.row, index) = token;
        args.top_logprobs.at<float>(to.row, index) = logprob;
      });
}

template <class T>
__global__ void __launch_bounds__(512, 2) sample(const GRID_CONSTANT SampleArgs args) {
  await_earlier_kernels();
  using R = Row<T, Bitmask>;
  const Cluster cluster(args.batch.blocks);
  const RowIndex index = row_index_of(args.batch.shape, cluster.row());
  const R row = masked_row<T>(args.batch, index);
  cluster.wait_for_start();
  const Filters filters = row_filters(args.batch, index);
  // The last warp has the fewest tiles to scan, so it does the set-up.
  if (threadIdx.x == blockDim.x - 1 && cluster.rank() == 0)
    shared<R>() = row, prepare_job(args, index, filters);
  if (!scan_row(row, scan_options_for(filters, args.logprobs_mode, false), cluster)) return;
  write_results<R>(args, sample_row<R>(cluster));
}
