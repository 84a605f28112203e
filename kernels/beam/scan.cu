// The first half of a beam step. For each live beam, it finds the best score in each share and
// tile.
//
// A score rises with its logit, so the peaks of the raw row convert directly to scores. Only the
// shares that hold a penalised or banned token are read again.
#include "beam/rows.cuh"
#include "row/scanned_row.cuh"

// Stands in for a share's peak that must be recomputed.
constexpr u32 STALE = ~0u;

// Writes the row's marks and bans. `forced` is the token that is forced next, or -1. The whole
// block calls this.
__device__ __forceinline__ void apply_rules(const BeamState& s, const RowRules& row_rules,
                                            const History& history, int node, int forced) {
  const Rules& rules = row_rules.rules;
  const TokenBitmap allowed = row_rules.allowed();
  if (rules.marked && forced < 0) row_rules.write_marks(history);
  if (s.trie.tokens || forced >= 0) {
    fill_words(allowed.words, row_rules.words(), 0);
    __syncthreads();
  }
  if (s.trie.tokens) {
    const bool may_end = history.appended_count >= rules.min_new;
    for (int child = s.trie.first_child[node] + threadIdx.x; child < s.trie.first_child[node + 1];
         child += blockDim.x) {
      const int id = s.trie.tokens[child];
      const bool is_allowed = (may_end || !is_leaf(s.trie, child)) &&
                              (!rules.has_permanent_bans || row_rules.always_allowed().has(id));
      if (forced < 0 ? is_allowed : id == forced) allowed.allow(id);
    }
    __syncthreads();
    if (forced < 0) row_rules.add_bans(history, allowed);
  } else if (forced >= 0) {
    if (threadIdx.x == 0) allowed.allow(forced);
  } else if (rules.has_temporary_bans(history.appended_count)) {
    row_rules.write_bans(history, allowed);
  }
  __syncthreads();
}

// Converts a share's best logit to its best score. Returns STALE if the edits may have changed
// which token is best.
__device__ __forceinline__ u32 converted_peak(const ScoreEdits& scores, int share, int size) {
  if (scores.penalties.active()) {
    u32 some_banned = 0, all_banned = ~0u, marked = 0;
#pragma unroll 1
    for (int first = first_id(share); first < size; first += TILE_STRIDE) {
      const EditBits edit = scores.fetch<LANE_CHUNKS>(first);
      some_banned |= edit.banned, all_banned &= edit.banned, marked |= edit.marked();
    }
    if (all_banned == ~0u) return ORDERED_NEG_INF;
    if (some_banned | marked) return STALE;
  }
  const u32 peak = share_peaks()[share];
  return peak == ORDERED_NEG_INF ? peak : to_ordered(scores.unmarked_value(from_ordered(peak)));
}

// Applies a second log-softmax, after the edits, and turns the shares' peaks into scores. The peaks
// must have just been recomputed with a `cum_logprob` of 0. Only the recomputed shares are read
// again. The whole block calls this.
template <class R>
__device__ __noinline__ void normalise_again(float cum_logprob) {
  R& row = shared<R>();
  const int shares = 32 * ScannedRow<R>::tiles();
  u32 top = ORDERED_NEG_INF;
  for (int share = threadIdx.x; share < shares; share += blockDim.x)
    top = max(top, share_peaks()[share]);
  const Weights weights{from_ordered(block_max(top)), LOG2_E};

  float* sums = shared<ScanSummary>().share_sums;
  u64 mass = 0;
  ScannedRow<R>::for_each_listed_chunk([&](int share, int first) {
    if (first == first_id(share)) sums[share] = 0;
    row.visit_chunks(first, 0, MIN_FINITE_KEY, [&](Key key) { mass += weights.mass(key); });
  });
  for (int share = threadIdx.x; share < shares; share += blockDim.x)
    if (const u32 peak = share_peaks()[share]; peak != ORDERED_NEG_INF)
      mass += Weights::to_mass(sums[share] * weights.of(from_ordered(peak)));
  mass = block_sum(mass);

  ScoreEdits& scores = row.edits;
  if (threadIdx.x == 0) {
    const float offset = clamp_finite(-weights.best - logf(Weights::to_weight(mass)));
    shared<Normaliser>().offset = scores.offset = offset, scores.cum_logprob = cum_logprob;
  }
  __syncthreads();
  for (int share = threadIdx.x; share < shares; share += blockDim.x)
    if (u32& peak = share_peaks()[share]; peak != ORDERED_NEG_INF)
      peak = to_ordered(scores.sum_with(from_ordered(peak)));
  __syncthreads();
}

// Recomputes the peak of each share that holds an end id, leaving out all end ids. The whole block
// calls this.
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
    u32 ordered = ORDERED_NEG_INF;
#pragma unroll 1
    for (int first = first_id(share); first < row.logits.size; first += TILE_STRIDE) {
      const u32 id = first + nth_offset(lane());
      float x = id < row.logits.size ? row.at(id) : -INF;
      for (u32 lanes = neighbours; lanes; lanes &= lanes - 1) {
        const int other = __ffs(lanes) - 1;
        if ((id == __shfl_sync(~0u, low, other)) | (id == __shfl_sync(~0u, high, other))) x = -INF;
      }
      if (x == x) ordered = max(ordered, to_ordered(x));
    }
    if (const u32 top = warp_max(ordered); lane() == 0) atomicMin(share_peaks() + share, top);
  }
  __syncthreads();
}

// Copies the shares' peaks to global memory, with the peak of each tile.
__device__ __forceinline__ void store_peaks(Peaks to, i64 row, int tiles) {
  for (int tile = warp(); tile < tiles; tile += warps()) {
    const i64 index = row * tiles + tile;
    const u32 ordered = to.shares[index * 32 + lane()] = share_peaks()[tile * 32 + lane()];
    if (const u32 top = warp_max(ordered); lane() == 0) to.tiles[index] = top;
  }
}

template <class T>
__global__ void __launch_bounds__(512, 2) beam_scan(const GRID_CONSTANT BeamStepArgs args) {
  await_earlier_kernels();
  let_next_kernel_start();
  using R = Row<T, ScoreEdits>;
  const BeamState& s = args.state;
  const Cluster cluster(args.blocks);
  const int row = cluster.row(), slot = row / s.width, tiles = count_tiles(s.vocab_size);
  const Logits<T> logits = beam_logits<T>(args, slot, row);
  cluster.wait_for_start();
  cluster.prefetch_row(logits);

  BeamRequest& search = shared<BeamRequest>();
  Beam& beam = shared<Beam>();
  bool live = false;
  if (threadIdx.x == 0) {
    search = s.searches[slot], beam = s.beams[row];
    live = is_running(s, slot, search) & (row % s.width < search.live);
    shared<Normaliser>().forced =
        RowRules{.rules = search.rules, .store = s.store, .slot = slot, .row = row}.forced(
            search.length);
  }
  if (!__syncthreads_or(live)) return cluster.skip_scan();
  if (!scan_row(Row<T, Bitmask>{.logits = logits, .edits = {}, .edited = false},
                {.scale = LOG2_E, .share_peaks = true}, cluster))
    return;

  const i64 own = history_offset(s, slot, row % s.width, search.length);
  write_history(s, slot, beam, search.length, s.tokens + own, s.logprobs + own, threadIdx.x,
                blockDim.x);
  cluster.await_summary();
  const TileStats& raw = shared<ScanSummary>().tiles;
  const u32 peak = row_peak(raw);
  const RowRules row_rules{.rules = search.rules, .store = s.store, .slot = slot, .row = row};
  Normaliser& normaliser = shared<Normaliser>();
  const int forced = normaliser.forced, normalize = forced < 0 ? search.normalize : NORMALIZE_NEVER;
  if (warp() == 0) {
    const float log_total = logf(row_weight(raw, {from_ordered(peak), LOG2_E}));
    if (lane() == 0) {
      Normaliser found{.forced = forced};
      if (normalize != NORMALIZE_NEVER)
        found.best = from_ordered(peak), found.log_total = log_total;
      R own_row = beam_row<T>(args, search, slot, row, found, beam.cum_logprob);
      if ((normalize == NORMALIZE_AFTER) & own_row.edited) own_row.edits.cum_logprob = 0;
      shared<R>() = own_row;
      normaliser.best = found.best, normaliser.log_total = found.log_total, normaliser.offset = 0;
    }
  }
  __syncthreads();

  const bool scored = ((peak > ORDERED_NEG_INF) | (forced >= 0)) & (peak <= to_ordered(INF));
  const bool edited = scored & shared<R>().edited;
  if (edited) {
    const History history{.stored = row_rules.ids(),
                          .appended = s.tokens + own,
                          .stored_count = search.rules.prompt_length,
                          .appended_count = search.length};
    apply_rules(s, row_rules, history, beam.node, forced);
  }
  const ScoreEdits scores = shared<R>().edits;
  // A row that has a NaN, or only -inf, gives every share the row's peak unconverted.
  for (int share = threadIdx.x; share < 32 * tiles; share += blockDim.x)
    share_peaks()[share] = scored ? converted_peak(scores, share, s.vocab_size) : peak;
  __syncthreads();
  if (edited) recompute_peaks<R>(STALE);
  if (edited & (normalize == NORMALIZE_AFTER)) normalise_again<R>(beam.cum_logprob);
  if (threadIdx.x == 0) s.normalisers[row] = normaliser;
  store_peaks(s.peaks, row, tiles);
  if (!has_many_ends(s, search.rules)) return;
  if (scored) drop_ends<R>(row_rules.end_ids(), search.rules.end_count);
  store_peaks(s.unfinished_peaks, row, tiles);
}
