// Resets all eight fields of a pool of finished beams in one launch. The grid spans the largest
// field, and a thread clears its positions in every field that is long enough to have them.
#include "beam/pool.cuh"

struct ResetHypothesesArgs {
  Pool pool;
  i64 requests, entries, tokens;  // B, B * 2K and B * 2K * L
  int end_id;
};

__global__ void reset_hypotheses(const GRID_CONSTANT ResetHypothesesArgs a) {
  await_earlier_kernels();
  const Pool& p = a.pool;
  const i64 size = max(a.tokens, a.entries), threads = i64(gridDim.x) * blockDim.x;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < size; i += threads) {
    if (i < a.tokens) p.output_ids_tgt[i] = a.end_id, p.log_probs[i] = 0;
    if (i < a.entries) p.sequence_lengths_tgt[i] = 0, p.cum_log_probs[i] = p.normed_scores[i] = 0;
    if (i < a.requests) p.min_normed_scores[i] = 0, p.num_beams[i] = 0, p.is_done[i] = false;
  }
}
