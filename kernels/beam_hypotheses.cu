// Resets all eight fields of a pool of finished beams in one launch. The grid spans the largest
// field, and a thread clears its positions in every field that is long enough to have them.
#include "array.cuh"

struct ResetHypothesesArgs {
  int* output_ids_tgt;
  int* sequence_lengths_tgt;
  float* cum_log_probs;
  float* normed_scores;
  float* log_probs;
  float* min_normed_scores;
  int* num_beams;
  bool* is_done;
  i64 requests, entries, tokens;  // B, B * 2K and B * 2K * L
  int end_id;
};

__global__ void reset_hypotheses(const GRID_CONSTANT ResetHypothesesArgs a) {
  const i64 size = max(a.tokens, a.entries), threads = i64(gridDim.x) * blockDim.x;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < size; i += threads) {
    if (i < a.tokens) a.output_ids_tgt[i] = a.end_id, a.log_probs[i] = 0;
    if (i < a.entries) a.sequence_lengths_tgt[i] = 0, a.cum_log_probs[i] = a.normed_scores[i] = 0;
    if (i < a.requests) a.min_normed_scores[i] = 0, a.num_beams[i] = 0, a.is_done[i] = false;
  }
}
