// Computes the results of `score` for whole rows, from the summaries of their shards. Each block
// takes one row.
#include "shards/summaries.cuh"

struct MergeArgs {
  ScoredRows rows;  // only the ids and the temperature are read
  ShardSummaries summaries;
  ScoreArrays out;  // each rank is 1, or 0 for padding, until the shards count the tokens ahead
  Array token_logits;     // if ranks are wanted, gets each id's logit, which that count needs
};

// Calls `visit(its softmax)` for each shard that has a token above -inf.
template <class F>
__device__ __forceinline__ void for_each_shard(const ShardSummaries& summaries, RowIndex row,
                                               F visit) {
  for (int shard = 0; shard < summaries.count; ++shard) {
    const RowSoftmax part = summaries.of<RowSoftmax>(shard, summaries.first.softmax, row);
    if (part.log_total == part.log_total) visit(part);
  }
}

// Combines the shards' softmaxes. Each thread does so for itself, in the order of the shards.
__device__ __forceinline__ RowSoftmax merged_softmax(const ShardSummaries& summaries, RowIndex row,
                                                     float scale) {
  Weights weights{-INF, scale};
  for_each_shard(summaries, row, [&](RowSoftmax part) {
    weights.best = float_max<false>(weights.best, part.best);
  });
  float total = 0, entropy_sum = 0;
  for_each_shard(summaries, row, [&](RowSoftmax part) {
    const float log_weight = fmaf(fminf(weights.exponent(part.best), 0), LN_2, part.log_total);
    if (const float weight = expf(log_weight))
      total += weight, entropy_sum += weight * (part.entropy - log_weight);
  });
  return {
      .best = weights.best, .log_total = logf(total), .entropy = logf(total) + entropy_sum / total};
}

// Asking for 8 blocks gives each thread 64 registers. Left to choose, the assembler may spill.
__global__ void __launch_bounds__(SHORT_LIST, 8) merge_scores(const GRID_CONSTANT MergeArgs args) {
  await_earlier_kernels();
  const ScoredRows& rows = args.rows;
  const ShardSummaries& summaries = args.summaries;
  const ScoreArrays& out = args.out;
  const RowIndex row = row_index_of(rows.shape, blockIdx.x);
  const int status = summaries.status(row);
  if (is_padding(rows, row) || status) {
    for (u32 n = threadIdx.x; args.token_logits.data && n < rows.count; n += blockDim.x)
      args.token_logits.at<float>(row, n) = NOT_A_NUMBER;
    return write_blanks(rows, out, row, status);
  }

  const Temperature temperature = row_temperature(rows, row);
  const RowSoftmax softmax = merged_softmax(summaries, row, temperature.scale);
  const auto to_output = [&](float x) { return logprob_of(x, softmax, temperature); };
  if (threadIdx.x == 0) out.set_row(row, STATUS_OK, softmax);
  for (u32 n = threadIdx.x; n < rows.count; n += blockDim.x) {
    const int token = row_token(rows, row, n);
    float x = -INF;  // every shard but the token's own gives -inf or NaN
    for (int shard = 0; shard < summaries.count; ++shard)
      x = float_max<false>(x, summaries.of<float>(shard, summaries.first.logprobs, row, n));
    out.logprobs.at<float>(row, n) = token < 0 ? 0 : to_output(x);
    if (out.ranks.data)
      out.ranks.at<int>(row, n) = token >= 0, args.token_logits.at<float>(row, n) = x;
  }
  if (out.top_count) {
    SelectionScratch& s = shared<SelectionScratch>();
    out.set_top(row, s.sorted, merge_lists(s, summaries, row), 0, to_output);
  }
}
