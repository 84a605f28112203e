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

__device__ __forceinline__ void report(const SampleArgs& args, const Drawn& drawn) {
  const RowIndex row = shared<RowIndex>();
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
  await_earlier_kernels();
  using R = Row<T, Bitmask>;
  const Team team{args.batch.blocks};
  const RowIndex index = locate(args.batch.shape, team.row());
  const R row = masked_row<T>(args.batch, index);
  const Filters filters = row_filters<T>(args.batch, index, team);
  Job& job = shared<Job>();
  if (warp() == warps() - 1) team.prefetch_row(row.logits);  // it may first wait for a seed
  if (threadIdx.x == blockDim.x - 1 && team.rank() == 0) {
    const u32 stream = u64(args.stream.data) + args.stream.offset(index);
    const Noise noise{value(args.seed, index), value(args.step, index), stream};
    job = {filters, noise, args.mode, args.top_count, args.ranks.data != nullptr};
    shared<R>() = row, shared<RowIndex>() = index;
  }
  if (scan_row(row, wanted_for(filters, args.mode), team)) report(args, sample_row<R>(job, team));
}
