// The first half of a beam step, for each live beam: the best score in each share and tile.
//
// A score rises with its logit, so the peaks of the raw row convert directly. Only the shares that
// hold a penalised or banned token are read again.
#include "beam/rows.cuh"
#include "row/tokens.cuh"

constexpr u32 STALE = ~0u;

// Writes the row's marks and bans. The whole block calls it.
__device__ __forceinline__ void apply_rules(const BeamState& s, const RuledRow& ruled,
                                            const History<int>& history, int node) {
  if (ruled.rules.marked) ruled.write_marks(history);
  if (s.trie.tokens) {
    ruled.reset_allowed(false);
    const bool may_end = history.output_length >= ruled.rules.min_new;
    for (int child = s.trie.first_child[node] + threadIdx.x; child < s.trie.first_child[node + 1];
         child += blockDim.x)
      if (const u32 id = s.trie.tokens[child]; may_end || !is_leaf(s.trie, child))
        atomicOr(ruled.allowed() + id / 32, 1u << id % 32);
    __syncthreads();
  } else if (ruled.has_bans(history.output_length)) {
    ruled.reset_allowed(true);
  }
  ruled.write_bans(history);
  __syncthreads();
}

// A share's best score, from its best logit; STALE if the edits may have changed which that is.
__device__ __forceinline__ u32 converted_peak(const Scores& scores, int share, int size) {
  if (scores.penalties.active()) {
    u32 some_banned = 0, all_banned = ~0u, marked = 0;
#pragma unroll 1
    for (int first = first_id(share); first < size; first += FOLD) {
      const Edit edit = scores.fetch<CHUNKS>(first);
      some_banned |= edit.banned, all_banned &= edit.banned, marked |= edit.marked();
    }
    if (all_banned == ~0u) return ABSENT;
    if (some_banned | marked) return STALE;
  }
  return level_of(scores.plain(value_at(share_peaks()[share])));
}

template <class T>
__global__ void __launch_bounds__(512, 2) beam_scan(const GRID_CONSTANT BeamStepArgs args) {
  await_earlier_kernels();
  let_next_kernel_start();
  using R = Row<T, Scores>;
  const BeamState& s = args.state;
  const Team team(args.blocks);
  const int row = team.row(), slot = row / s.width, tiles = count_tiles(s.vocab_size);
  const Logits<T> logits = beam_logits<T>(args, slot, row);
  team.meet();
  team.prefetch_row(logits);

  Search& search = shared<Search>();
  Beam& beam = shared<Beam>();
  bool live = false;
  if (threadIdx.x == 0) {
    search = s.searches[slot], beam = s.beams[row];
    live = s.finish[slot] == FINISH_RUNNING && row % s.width < search.live;
  }
  if (!__syncthreads_or(live)) return team.leave();
  if (!scan_row(Row<T, Bitmask>{logits, {}, false}, {LOG2_E, false, false, true}, team)) return;

  const i64 own = history_of(s, slot, row % s.width, search.length);
  spell(s, slot, beam, search.length, s.tokens + own, s.logprobs + own, threadIdx.x, blockDim.x);
  team.await_summary();
  const Tiles& raw = shared<Summary>().tiles;
  const u32 peak = row_peak(raw);
  const bool scored = peak > ABSENT && peak <= level_of(INF);
  if (warp() == 0) {
    const float log_total = logf(row_weight(raw, {value_at(peak), LOG2_E}));
    if (lane() == 0) {
      Beam& stored = s.beams[row];
      stored.best = value_at(peak), stored.log_total = log_total;
      shared<R>() = beam_row<T>(args, search, slot, row,
                                Beam{0, 0, 0, 0, beam.cum_logprob, value_at(peak), log_total});
    }
  }
  __syncthreads();

  const Scores& scores = shared<R>().edits;
  const bool edited = scored && scores.penalties.active();
  if (edited) {
    const RuledRow ruled{search.rules, s.store, slot, row};
    apply_rules(s, ruled, ruled.history(s.tokens + own, search.length), beam.node);
  }
  // A row of NaN or of -inf passes its peak on as it is.
  for (int share = threadIdx.x; share < 32 * tiles; share += blockDim.x)
    share_peaks()[share] = scored ? converted_peak(scores, share, s.vocab_size) : peak;
  __syncthreads();
  if (edited) refresh_peaks<R>(STALE);

  for (int tile = warp(); tile < tiles; tile += warps()) {
    const i64 index = i64(row) * tiles + tile;
    const u32 level = s.share_peaks[index * 32 + lane()] = share_peaks()[tile * 32 + lane()];
    if (const u32 top = warp_max(level); lane() == 0) s.tile_peaks[index] = top;
  }
}
