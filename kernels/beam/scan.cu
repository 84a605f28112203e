// The first half of a beam step, for each live beam: the best score in each share and tile.
//
// A score rises with its logit, so the peaks of the raw row convert directly. Only the shares that
// hold a penalised or banned token are read again.
#include "beam/rows.cuh"
#include "row/tokens.cuh"

constexpr u32 STALE = ~0u;

// Writes the row's marks and bans. `forced` is its next token or -1. The whole block calls it.
__device__ __forceinline__ void apply_rules(const BeamState& s, const RuledRow& ruled,
                                            const History& history, int node, int forced) {
  const Rules& rules = ruled.rules;
  const Allowed allowed = ruled.allowed();
  if (rules.marked && forced < 0) ruled.write_marks(history);
  if (s.trie.tokens || forced >= 0) {
    fill_words(allowed.words, ruled.words(), 0);
    __syncthreads();
  }
  if (s.trie.tokens) {
    const bool may_end = history.recent_count >= rules.min_new;
    for (int child = s.trie.first_child[node] + threadIdx.x; child < s.trie.first_child[node + 1];
         child += blockDim.x) {
      const int id = s.trie.tokens[child];
      const bool free = (may_end || !is_leaf(s.trie, child)) &&
                        (!rules.restricted || ruled.permitted().has(id));
      if (forced < 0 ? free : id == forced) allowed.allow(id);
    }
    __syncthreads();
    if (forced < 0) ruled.add_bans(history, allowed);
  } else if (forced >= 0) {
    if (threadIdx.x == 0) allowed.allow(forced);
  } else if (rules.bans_for_now(history.recent_count)) {
    ruled.write_bans(history, allowed);
  }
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
  const u32 peak = share_peaks()[share];
  return peak == ABSENT ? peak : level_of(scores.plain(value_at(peak)));
}

// Normalises the edited row, whose peaks have just been refreshed with a sum of 0, and makes them
// those of its scores. Only the refreshed shares are read again. The whole block calls it.
template <class R>
__device__ __noinline__ void normalise_again(float cum_logprob) {
  R& row = shared<R>();
  const int shares = 32 * Tokens<R>::tiles();
  u32 top = ABSENT;
  for (int share = threadIdx.x; share < shares; share += blockDim.x)
    top = max(top, share_peaks()[share]);
  const Weights weights{value_at(block_max(top)), LOG2_E};

  float* sums = shared<Summary>().share_sums;
  u64 mass = 0;
  Tokens<R>::for_each_picked([&](int share, int first) {
    if (first == first_id(share)) sums[share] = 0;
    row.visit_chunks(first, 0, WORST, [&](Key key) { mass += weights.mass(key); });
  });
  for (int share = threadIdx.x; share < shares; share += blockDim.x)
    if (const u32 peak = share_peaks()[share]; peak != ABSENT)
      mass += Weights::to_mass(sums[share] * weights.of(value_at(peak)));
  mass = block_sum(mass);

  Scores& scores = row.edits;
  if (threadIdx.x == 0) {
    const float offset = clamp_finite(-weights.best - logf(Weights::to_weight(mass)));
    shared<Normaliser>().offset = scores.offset = offset, scores.cum_logprob = cum_logprob;
  }
  __syncthreads();
  for (int share = threadIdx.x; share < shares; share += blockDim.x)
    if (u32& peak = share_peaks()[share]; peak != ABSENT)
      peak = level_of(scores.sum_with(value_at(peak)));
  __syncthreads();
}

// Finds anew the peaks of the shares that hold an end id, without any. The whole block calls it.
template <class R>
__device__ __noinline__ void drop_ends(const int* end_ids, int count) {
  static_assert(MAX_END_IDS == 64);
  const R& row = shared<R>();
  const u32 low = lane() < count ? end_ids[lane()] : ~0u;
  const u32 high = 32 + lane() < count ? end_ids[32 + lane()] : ~0u;
  __syncthreads();
#pragma unroll 1
  for (int i = warp(); i < count; i += warps()) {
    const u32 end = __shfl_sync(~0u, i < 32 ? low : high, i), share = share_of(end);
    if (end >= row.logits.size) continue;
    const u32 neighbours = __ballot_sync(~0u, share_of(low) == share || share_of(high) == share);
    u32 level = ABSENT;
#pragma unroll 1
    for (int first = first_id(share); first < row.logits.size; first += FOLD) {
      const u32 id = first + nth_offset(lane());
      float x = id < row.logits.size ? row.at(id) : -INF;
      for (u32 lanes = neighbours; lanes; lanes &= lanes - 1) {
        const int other = __ffs(lanes) - 1;
        if ((id == __shfl_sync(~0u, low, other)) | (id == __shfl_sync(~0u, high, other))) x = -INF;
      }
      if (x == x) level = max(level, level_of(x));
    }
    if (const u32 top = warp_max(level); lane() == 0) atomicMin(share_peaks() + share, top);
  }
  __syncthreads();
}

__device__ __forceinline__ void store_peaks(Peaks to, i64 row, int tiles) {
  for (int tile = warp(); tile < tiles; tile += warps()) {
    const i64 index = row * tiles + tile;
    const u32 level = to.shares[index * 32 + lane()] = share_peaks()[tile * 32 + lane()];
    if (const u32 top = warp_max(level); lane() == 0) to.tiles[index] = top;
  }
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
    live = goes_on(s, slot, search) & (row % s.width < search.live);
    shared<Normaliser>().forced = RuledRow{search.rules, s.store, slot, row}.forced(search.length);
  }
  if (!__syncthreads_or(live)) return team.leave();
  if (!scan_row(Row<T, Bitmask>{logits, {}, false}, {LOG2_E, false, false, true}, team)) return;

  const i64 own = history_of(s, slot, row % s.width, search.length);
  spell(s, slot, beam, search.length, s.tokens + own, s.logprobs + own, threadIdx.x, blockDim.x);
  team.await_summary();
  const Tiles& raw = shared<Summary>().tiles;
  const u32 peak = row_peak(raw);
  const RuledRow ruled{search.rules, s.store, slot, row};
  Normaliser& normaliser = shared<Normaliser>();
  const int forced = normaliser.forced, normalize = forced < 0 ? search.normalize : NORMALIZE_NEVER;
  if (warp() == 0) {
    const float log_total = logf(row_weight(raw, {value_at(peak), LOG2_E}));
    if (lane() == 0) {
      Normaliser found{0, 0, 0, forced};
      if (normalize != NORMALIZE_NEVER) found.best = value_at(peak), found.log_total = log_total;
      R own_row = beam_row<T>(args, search, slot, row, found, beam.cum_logprob);
      if ((normalize == NORMALIZE_AFTER) & own_row.edited) own_row.edits.cum_logprob = 0;
      shared<R>() = own_row;
      normaliser.best = found.best, normaliser.log_total = found.log_total, normaliser.offset = 0;
    }
  }
  __syncthreads();

  const bool scored = ((peak > ABSENT) | (forced >= 0)) & (peak <= level_of(INF));
  const bool edited = scored & shared<R>().edited;
  if (edited) {
    const History history{ruled.ids(), s.tokens + own, search.rules.prompt_length, search.length};
    apply_rules(s, ruled, history, beam.node, forced);
  }
  const Scores scores = shared<R>().edits;
  // A row of NaN or of -inf passes its peak on as it is.
  for (int share = threadIdx.x; share < 32 * tiles; share += blockDim.x)
    share_peaks()[share] = scored ? converted_peak(scores, share, s.vocab_size) : peak;
  __syncthreads();
  if (edited) refresh_peaks<R>(STALE);
  if (edited & (normalize == NORMALIZE_AFTER)) normalise_again<R>(beam.cum_logprob);
  if (threadIdx.x == 0) s.normalisers[row] = normaliser;
  store_peaks(s.peaks, row, tiles);
  if (!has_many_ends(s, search.rules)) return;
  if (scored) drop_ends<R>(ruled.end_ids(), search.rules.end_count);
  store_peaks(s.unfinished_peaks, row, tiles);
}
