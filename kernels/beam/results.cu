// Writes each request's best hypotheses, in order. Its live beams compete too, and are stored for
// that in the spare half of the pool. There is one block for each request, and one thread for each
// beam.
#include "beam/hypotheses.cuh"

struct BeamResultsArgs {
  BeamState state;
  int first_slot, columns;
  i64* tokens;
  float* logprobs;
  int* lengths;
  float* scores;
  float* cum_logprobs;
  int* counts;
};

struct Ranking {
  int entries[MAX_BEAM_WIDTH];
};

// Fills the block's Ranking and returns its size.
__device__ __forceinline__ int rank_results(const RequestPool& pool) {
  const BeamState& s = pool.s;
  const BeamRequest& search = s.searches[pool.slot];
  const int i = threadIdx.x, pooled = pool.count();
  const int live = search.length && !s.trie.tokens ? search.live : 0;

  MergeRanks& merge = shared<MergeRanks>();
  const Beam beam = i < live ? s.beams[pool.slot * s.width + i] : Beam{};
  const float score = i < live ? score_of(s, pool.slot, beam.cum_logprob, search.length) : 0;
  pool.store(i < live ? s.width + i : -1, beam, search.length, score);
  merge.incoming[i] = to_ordered(score);
  if (i < pooled) merge.pooled[i] = to_ordered(pool.score(pool.order()[i]));
  __syncthreads();

  const auto place = [&](int entry, int rank) {
    if (rank < s.width) shared<Ranking>().entries[rank] = entry;
  };
  if (i < pooled) place(pool.order()[i], merge.rank_pooled(i, live));
  if (i < live) place(s.width + i, merge.rank_incoming(i, pooled));
  __syncthreads();
  return min(pooled + live, s.width);
}

__global__ void __launch_bounds__(MAX_BEAM_WIDTH)
    beam_results(const GRID_CONSTANT BeamResultsArgs args) {
  await_earlier_kernels();
  const BeamState& s = args.state;
  const RequestPool pool{s, args.first_slot + int(blockIdx.x)};
  const int finish = s.finish[pool.slot];
  const int count = finish == FINISH_IDLE || finish == FINISH_ERROR ? 0 : rank_results(pool);
  if (threadIdx.x == 0) args.counts[blockIdx.x] = count;

  for (int rank = warp(); rank < s.width; rank += warps()) {
    const i64 to = i64(blockIdx.x) * s.width + rank;
    const i64 from = rank < count ? pool.index(shared<Ranking>().entries[rank]) : 0;
    const int length = rank < count ? s.pool.sequence_lengths_tgt[from] : 0;
    for (int i = lane(); i < args.columns; i += 32) {
      args.tokens[to * args.columns + i] =
          i < length ? s.pool.output_ids_tgt[from * s.max_new + i] : s.pad_id;
      args.logprobs[to * args.columns + i] =
          i < length ? s.pool.log_probs[from * s.max_new + i] : 0;
    }
    if (lane()) continue;
    args.lengths[to] = length;
    args.scores[to] = length ? s.pool.normed_scores[from] : -INF;
    args.cum_logprobs[to] = length ? s.pool.cum_log_probs[from] : -INF;
  }
}
