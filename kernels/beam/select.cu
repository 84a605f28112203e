// The second half of a beam step, with one block for each request and one thread for each beam. It
// ranks the best candidates, moves the finished ones to the pool, and decides whether the search
// continues.
#include "beam/candidates.cuh"
#include "beam/hypotheses.cuh"
#include "core/sort.cuh"

// Finds the best `width` candidates. Thread i gets the key of the ith best, or 0. They must be
// among the best `needed` of all candidates, counting those that `unfinished_only` filters out.
template <class T>
__device__ __noinline__ Key best_candidates(Candidates<T> candidates, float best, int needed) {
  SelectionScratch& s = shared<SelectionScratch>();
  const int width = candidates.args.state.width;
  Key bound = bound_from_peaks(s, candidates.peaks(needed), best, needed);
  candidates.list_shares(bound);
  // If logits tie, all of a tile's shares may reach its peak, so the bound is tightened.
  if (shared<ListedShares>().shares > 4 * needed + 1024) {
    const IndexedSource<ListedPeaks> listed{candidates.listed_peaks()};
    bound = kth_best(s, listed, bound, best, needed, needed / 4);
  }
  const int count = gather_best(s, candidates, bound, best, width, LIST_CAPACITY);
  const bool few = count <= SHORT_LIST;
  if (few) rank_sort(s.list, count, s.sorted, width);
  else merge_sort(s.list, count);
  return threadIdx.x < min(count, width) ? (few ? s.sorted : s.list)[threadIdx.x] : 0;
}

// Says whether the pool is full and the best live beam is not expected to improve it.
__device__ __forceinline__ bool cannot_improve(const RequestPool& pool, const BeamRequest& search,
                                               float cum_logprob) {
  if (pool.count() < pool.s.width) return false;
  if (search.early_stopping == EARLY_STOPPING_AT_ONCE) return true;
  const int length =
      search.early_stopping == EARLY_STOPPING_FULL_LENGTH ? search.rules.max_new
                                                          : search.length + 1;
  return to_ordered(score_of(pool.s, pool.slot, cum_logprob, length)) <=
         to_ordered(pool.s.pool.min_normed_scores[pool.slot]);
}

// Advances the search by one token, and returns its Finish code. If it is still running, thread i
// has the ith live beam in `key`, or 0.
template <class T>
__device__ __forceinline__ int advance(const BeamStepArgs& args, Key& key) {
  const BeamState& s = args.state;
  const BeamRequest& search = shared<BeamRequest>();
  const Candidates<T> all{.args = args, .unfinished_only = false};
  const RequestPool pool{s, int(blockIdx.x)};
  const int length = search.length + 1;
  const bool last = length == search.rules.max_new;

  const CandidatePeaks tiles = all.peaks(0);
  u32 peak = 0;
  for (int i = threadIdx.x; i < tiles.count(); i += blockDim.x) peak = max(peak, tiles.peaks[i]);
  peak = block_max(peak);
  if (peak > to_ordered(INF)) return FINISH_ERROR;

  key = peak == ORDERED_NEG_INF ? 0 : best_candidates(all, from_ordered(peak), s.width);
  const bool finishes = key && ((last && !s.trie.tokens) || all.finishes_beam(key));
  if (__syncthreads_or(finishes)) {
    pool.add(finishes, finishes ? all.extended(key) : Beam{}, length,
             score_of(s, pool.slot, value_of(key), length));
    if (last) return FINISH_LENGTH;
    const bool many_ends = has_many_ends(s, search.rules);
    if (many_ends && threadIdx.x == 0)
      shared<RequestPeaks>() = RequestPeaks::of(s, s.unfinished_peaks);
    __syncthreads();
    // A beam has at most `end_count` candidates that finish it, but with a trie it has any number.
    const int ends_per_beam = many_ends ? 0 : search.rules.end_count;
    const int needed = s.trie.tokens ? 1 << 28 : (1 + ends_per_beam) * s.width;
    key = best_candidates(Candidates<T>{.args = args, .unfinished_only = true}, from_ordered(peak),
                          needed);
  }
  if (last) return FINISH_LENGTH;
  const bool ends = threadIdx.x == 0 && (!key || cannot_improve(pool, search, value_of(key)));
  return __syncthreads_or(ends) ? FINISH_END : FINISH_RUNNING;
}

template <class T>
__global__ void __launch_bounds__(MAX_BEAM_WIDTH)
    beam_select(const GRID_CONSTANT BeamStepArgs args) {
  await_earlier_kernels();
  const BeamState& s = args.state;
  const int slot = blockIdx.x, first_row = slot * s.width, row = first_row + threadIdx.x;
  BeamRequest& search = shared<BeamRequest>();
  if (threadIdx.x == 0) search = s.searches[slot];
  if (threadIdx.x == 32) shared<RequestPeaks>() = RequestPeaks::of(s, s.peaks);
  Beam beam{.parent = int(threadIdx.x), .token = s.pad_id};

  if (__syncthreads_or(threadIdx.x == 0 && is_running(s, slot, search))) {
    Key key = 0;
    const int finish = advance<T>(args, key);
    const bool lives = key && finish == FINISH_RUNNING;
    if (lives) beam = Candidates<T>{.args = args, .unfinished_only = false}.extended(key);
    const int live = __syncthreads_count(lives);  // after this, no thread reads the old beams
    if (lives) s.beams[row] = beam;
    if (threadIdx.x == 0) {
      s.lengths[slot] = s.searches[slot].length = search.length + 1;
      s.searches[slot].live = live;
      s.finish[slot] = finish, s.pool.is_done[slot] = finish != FINISH_RUNNING;
      if (finish == FINISH_ERROR) s.status[slot] = STATUS_NAN_LOGITS;
    }
  }
  if (threadIdx.x >= s.width) return;
  args.tokens.at<i64>(row) = beam.token;
  args.parents.at<i64>(row) = first_row + beam.parent;
}
