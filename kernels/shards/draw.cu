// Draws the token that `sample` would draw with a small top-k, from each shard's best k tokens.
// Each block takes one row.
#include "sampling/batch.cuh"
#include "sampling/draw.cuh"
#include "shards/summaries.cuh"

struct ShardDrawArgs {
  RowShape shape;
  ShardSummaries summaries;
  int vocab_size;
  i64 invalid_token;
  FloatParam temperature, top_p, min_p;
  IntParam seed, step;
  Numbering stream;
  Array tokens, status;  // the status is optional
};

__global__ void __launch_bounds__(512) draw_from_shards(const GRID_CONSTANT ShardDrawArgs args) {
  await_earlier_kernels();
  const RowIndex row = row_index_of(args.shape, blockIdx.x);
  const Noise noise{.seed = row_value(args.seed, row),
                    .step = row_value(args.step, row),
                    .stream = args.stream.of(row)};
  const Filters filters =
      Filters::normalised(row_value(args.temperature, row), args.summaries.first.top_count,
                          row_value(args.top_p, row), row_value(args.min_p, row), args.vocab_size);
  const bool valid = filters.valid && !(args.step.rows.kind == 'i' && i64(noise.step) < 0);
  const int status = valid ? args.summaries.status(row) : STATUS_BAD_PARAMETER;
  Key drawn = 0;
  if (!status) {
    const int listed = merge_lists(shared<ScanSummary>().selection, args.summaries, row);
    drawn = filters.top_k == 1 ? short_list()[0] : draw_from_list(listed, filters, noise).key;
  }
  __syncthreads();  // an output may share memory with a parameter that other threads read
  if (threadIdx.x) return;
  args.tokens.at<i64>(row) = status ? args.invalid_token : id_of(drawn);
  if (args.status.data) args.status.at<int>(row) = status;
}
