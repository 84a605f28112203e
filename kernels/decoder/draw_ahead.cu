// Draws the token that would follow some drafts. This is the first half of `verify`, and all of
// `draft`.
//
// The grid holds the first positions of all rows, then their second positions, and so on. So at
// large batch sizes a position mostly starts after the one before it has finished, and is skipped
// if that one's token differed from its draft.
#include "decoder/drafts.cuh"
#include "decoder/draw.cuh"

// Loads the first `count` drafts into the PendingTokens, and returns true if the position after
// them cannot be reached. The whole block calls this. It contains the barrier that `load_snapshot`
// needs.
__device__ __forceinline__ bool load_drafts(const VerifyArgs& args, int row, int slot, int count) {
  PendingTokens& pending = shared<PendingTokens>();
  bool rejected = false;
  if (threadIdx.x == blockDim.x - 1) pending.count = count, shared<LeavingIds>().count = 0;
  if (const u32 n = threadIdx.x - 32; n < count && slot >= 0) {
    // Earlier outcomes are used only with one block per position. A cluster's blocks could see
    // different ones, and small batches gain nothing from them.
    const volatile int* outcomes = args.scratch.outcomes + slot * args.scratch.positions;
    const int outcome = args.blocks == 1 && !args.drafting ? outcomes[n] : PENDING;
    const int draft = pending.tokens[n] = draft_at(args, row, n);
    rejected = draft < 0 || (outcome != PENDING && outcome != draft);
  }
  return __syncthreads_or(rejected);
}

// Says whether the drafts end the request. The whole block calls this.
__device__ __noinline__ bool ended_by_drafts(const DecoderState& s) {
  const int count = shared<PendingTokens>().count;
  return __syncthreads_or(warp() == 0 && check_stops(s, shared<RequestSnapshot>(), count).finish !=
                                             FINISH_RUNNING);
}

// The row and position that a cluster draws.
struct DraftPosition {
  int row, position;
  i64 first;  // the row's LogitSpan::first

  __device__ RowIndex index() const { return {first + position, u32(row)}; }
  __device__ int scratch_index(const VerifyScratch& scratch, int slot) const {
    return slot * scratch.positions + position;
  }

  __device__ TokenBitmap bans(const VerifyArgs& args, const RequestSnapshot& snapshot) const {
    return args.scratch.bans(snapshot.row_rules(args.state), position);
  }

  __device__ void store_outcome(const VerifyArgs& args, int slot, int outcome) const {
    if (args.drafting) args.tokens.at<i64>(row) = max(outcome, -1);
    else if (slot >= 0) args.scratch.outcomes[scratch_index(args.scratch, slot)] = outcome;
  }

  template <class T>
  __device__ Logits<T> logits(const VerifyArgs& args) const {
    return {&args.logits.at<char>(index()), args.logits.step, args.state.vocab_size};
  }
};

// Works out what the drafts change for a request with `follows_history`. The first block writes the
// position's bans and DRY table for all. Every thread of the cluster calls this.
__device__ __noinline__ void follow_drafts(const VerifyArgs& args, bool is_first_block) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const DraftPosition& at = shared<DraftPosition>();
  if (snapshot.request.window < FOREVER) find_leaving(args.state, at.position);
  if (!is_first_block) return;
  search_history(args.state, at.position, at.bans(args, snapshot), at.position);
  __threadfence();
  __syncthreads();
}

// Fills the block's RequestSnapshot, PendingTokens, LeavingIds and DraftPosition. Returns true if
// the position is to be drawn, and otherwise stores SKIPPED as its outcome. Every thread of the
// cluster calls this.
template <class T>
__device__ __forceinline__ bool prepare(const VerifyArgs& args, Cluster cluster) {
  const DecoderState& s = args.state;
  const int row = u32(cluster.row()) % args.rows;
  const int position = args.drafting ? args.draft_count : u32(cluster.row()) / args.rows;
  const LogitSpan span = span_of(args, row);
  const DraftPosition at{.row = row, .position = position, .first = span.first};
  const bool has_logits = position < span.count;
  if (has_logits & (cluster.blocks > 1 || !position)) cluster.prefetch_row(at.logits<T>(args));
  if (threadIdx.x == 0) shared<DraftPosition>() = at;

  const int slot = slot_of(s, args.slots, row);
  load_snapshot(s, slot);
  const bool rejected = load_drafts(args, row, slot, position);
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  bool wanted = has_logits & !rejected & (position < snapshot.tokens_left());
  const bool follows = (position > 0) & snapshot.request.follows_history;
  if (wanted & args.drafting & (position > 0)) wanted = !ended_by_drafts(s);
  if (!wanted & (cluster.rank() == 0) & (threadIdx.x == 0))
    shared<DraftPosition>().store_outcome(args, slot, SKIPPED);
  if (wanted & follows) follow_drafts(args, cluster.rank() == 0);
  return wanted;
}

template <class R>
__device__ __forceinline__ void store_draw(const VerifyArgs& args, DrawResult drawn) {
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  const DraftPosition at = shared<DraftPosition>();
  const int status = status_of(snapshot, drawn);
  if (threadIdx.x == 32)
    at.store_outcome(args, snapshot.slot, status ? FAILED - status : drawn.token());
  if (!args.drafting & !status)
    write_records<R>(snapshot, args.scratch.records, at.scratch_index(args.scratch, snapshot.slot),
                     drawn);
}

template <class T>
__global__ void __launch_bounds__(512, 2) draw_ahead(const GRID_CONSTANT VerifyArgs args) {
  await_earlier_kernels();
  let_next_kernel_start();
  using R = Row<T, DraftEdits>;
  const DecoderState& s = args.state;
  const Cluster cluster(args.blocks);
  const bool wanted = prepare<T>(args, cluster);
  cluster.wait_for_start();
  cluster.sync();
  if (!wanted) return cluster.skip_scan();

  const RequestSnapshot snapshot = snapshot_after(s, shared<DraftPosition>().position);
  const DraftPosition at = shared<DraftPosition>();
  const bool own_bans = (at.position > 0) & snapshot.request.rules.bans_by_position();
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, at.index());
  if (scan_request<DraftEdits>(s, snapshot, at.position, at.logits<T>(args), mask,
                               own_bans ? at.bans(args, snapshot).words : nullptr, cluster))
    store_draw<R>(args, draw_token<R>(s, cluster));
}
