// One token for each row of logits: scan the row once, then draw from its summary.
#include "batch.cuh"
#include "sampler.cuh"

struct SampleArgs {
  Batch batch;
  Integer seed, step;
  Array stream;  // never read: a row's address is its stream's number
  int mode, top_count;
  i64 invalid_token;
  Array tokens, status, logprobs, ranks, top_tokens, top_logprobs;  // all but tokens are optional
};

__device__ __forceinline__ void report(const SampleArgs& args, RowIndex row, const Drawn& drawn) {
  if (threadIdx.x == 0) {
    args.tokens.at<i64>(row) = drawn.status ? args.invalid_token : drawn.token;
    if (args.status.data) args.status.at<int>(row) = drawn.status;
    if (args.logprobs.data) args.logprobs.at<float>(row) = drawn.logprob;
    if (args.ranks.data) args.ranks.at<int>(row) = drawn.rank;
  }
  if (threadIdx.x < args.top_count) {
    args.top_tokens.at<i64>(row, threadIdx.x) = drawn.top_token(threadIdx.x);
    args.top_logprobs.at<float>(row, threadIdx.x) = drawn.top_logprob(threadIdx.x);
  }
}

template <class T>
__global__ void __launch_bounds__(512, 2) sample(const GRID_CONSTANT SampleArgs args) {
  using R = Row<T, Bitmask>;
  const Team team{args.batch.blocks};
  const RowIndex row = locate(args.batch.shape, team.row());
  team.prefetch_row(row_logits<T>(args.batch, row));

  // Three warps set up side by side.
  Job& job = shared<Job>();
  if (warp() == 0) {
    const Filters filters = row_filters(args.batch, row);
    if (lane() == 0) job.filters = filters;
  } else if (threadIdx.x == 32) {
    const u32 stream = u64(args.stream.data) + args.stream.offset(row);
    job.noise = {value(args.seed, row), value(args.step, row), stream};
  } else if (threadIdx.x == 64) {
    shared<R>() = masked_row<T>(args.batch, row);
    job.logprobs = args.mode, job.top_logprobs = args.top_count, job.rank = args.ranks.data;
  }
  __syncthreads();

  if (scan_row(shared<R>(), job.sums(), team)) report(args, row, sample_row<R>(job));
}
