// The second half of `verify`, with one block for each row. It commits the tokens that `draw_ahead`
// drew, up to and including the first that differs from its draft or ends the request.
#include "decoder/drafts.cuh"

struct AcceptedCount {
  int count;
};

// Returns how many positions were reached: the first, and one more for each leading draft that
// matches. The whole warp calls this.
__device__ __forceinline__ int count_reached(const bool* matches) {
  for (int first = 0;; first += 32)
    if (const u32 lanes = __ballot_sync(~0u, !matches[first + lane()])) return first + __ffs(lanes);
}

// Copies the logprobs of the first `count` positions from the Scratch to the slot's output.
__device__ __forceinline__ void copy_records(const VerifyArgs& args, int count) {
  const DecoderState& s = args.state;
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const LogprobArrays& found = args.scratch.records;
  const i64 from = snapshot.slot * args.scratch.positions;
  const i64 to = i64(snapshot.slot) * s.max_length + snapshot.generated;
  if (threadIdx.x < count)
    s.records.logprobs[to + threadIdx.x] = found.logprobs[from + threadIdx.x];
  for (int i = threadIdx.x; i < count * s.top_count; i += blockDim.x) {
    s.records.top_tokens[to * s.top_count + i] = found.top_tokens[from * s.top_count + i];
    s.records.top_logprobs[to * s.top_count + i] = found.top_logprobs[from * s.top_count + i];
  }
}

__global__ void __launch_bounds__(256) accept(const GRID_CONSTANT VerifyArgs args) {
  await_earlier_kernels();
  struct DraftMatches { bool at[128]; };
  const DecoderState& s = args.state;
  const int row = blockIdx.x, n = threadIdx.x, slot = slot_of(s, args.slots, row);
  int* outcomes = shared<PendingTokens>().tokens;
  bool matches = false;
  if (n <= args.draft_count) {
    int* found = args.scratch.outcomes + max(slot, 0) * args.scratch.positions + n;
    const int outcome = slot < 0 ? SKIPPED : *found;
    const int draft = n < args.draft_count ? draft_at(args, row, n) : -1;
    if (slot >= 0) *found = PENDING;
    outcomes[n] = outcome, matches = draft >= 0 && outcome == draft;
  }
  if (n < 128) shared<DraftMatches>().at[n] = matches;
  if (n == 0) prefetch(s.store.end_ids + max(slot, 0) * MAX_END_IDS);
  load_snapshot(s, slot);
  __syncthreads();

  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  if (warp() == 0) {
    int count = 0;
    if (snapshot.tokens_left() > 0) {
      const int reached = count_reached(shared<DraftMatches>().at), last = outcomes[reached - 1];
      const StopResult stop = check_stops(s, snapshot, reached - (last < 0));
      store_stop_result(s, snapshot, stop, last < FAILED ? FAILED - last : STATUS_OK);
      count = stop.count;
    }
    if (n == 0) shared<AcceptedCount>().count = args.counts.at<int>(row) = count;
  }
  __syncthreads();

  const int count = shared<AcceptedCount>().count;
  if (n <= args.draft_count) args.tokens.at<i64>(row, n) = n < count ? outcomes[n] : s.pad_id;
  if (!count) return;
  if (snapshot.request.logprobs) copy_records(args, count);
  append(s, snapshot, count);
  if (snapshot.request.follows_history) follow_history(s, count);
}
