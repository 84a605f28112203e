// A snapshot of a block's request. It is read into shared memory once, where it costs no registers,
// and where all threads see the same values even while another stream starts or cancels the
// request.
//
// Code that runs in every step works on a local copy of the snapshot. The fields that it uses are
// then loaded together, whereas each test of a field in shared memory would add a load's latency.
#pragma once
#include "decoder/state.cuh"

constexpr int UNFORCED = -1, FAILED = -3;

struct alignas(16) RequestSnapshot {
  Request request;
  int slot, generated, finish;
  int forced;  // the token that is forced next, UNFORCED, or `FAILED - status` if none can follow

  // Returns how many more tokens the request may generate, which is 0 or less unless it is running.
  __device__ int tokens_left() const {
    return (finish == FINISH_RUNNING) * (request.rules.max_new - generated);
  }

  // Returns the number of ids in the prompt and the output. It is clamped, so it stays in bounds
  // even if the two counts come from different requests.
  __device__ int length(const DecoderState& s) const {
    return min(request.rules.prompt_length + generated, s.max_length);
  }

  __device__ RowRules row_rules(const DecoderState& s) const {
    return {.rules = request.rules, .store = s.store, .slot = slot, .row = slot};
  }

  __device__ ThinkingRules thinking_rules(const DecoderState& s) const {
    return {request.thinking, s.markers_of(slot)};
  }
};

// Tokens that follow the slot's output but are not yet part of it: drafts, or the tokens that are
// being committed.
struct PendingTokens {
  int count;
  int tokens[MAX_DRAFTS + 1];
};

// Returns the row's slot, or -1 if it has none or if an earlier row names the same slot. The whole
// block calls this. `resolve_slots` has already removed the repeats from a map of more than
// MAX_UNRESOLVED_ROWS rows.
__device__ __forceinline__ int slot_of(const DecoderState& s, const Array& slots, int row) {
  if (!slots.data) return row;
  const i64 slot = slots.integer(row);
  bool taken = slot < 0 || slot >= s.batch_size;
#pragma unroll 1
  for (int other = threadIdx.x; other < row && row < MAX_UNRESOLVED_ROWS; other += blockDim.x)
    taken |= slots.integer(other) == slot;
  return __syncthreads_or(taken) ? -1 : slot;
}

// Fills `shared<RequestSnapshot>()`. The whole block calls this, and must pass a barrier before it
// reads the snapshot.
__device__ __forceinline__ void load_snapshot(const DecoderState& s, int slot) {
  RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const int from = max(slot, 0);
  if (threadIdx.x < sizeof(Request) / 4)
    reinterpret_cast<u32*>(&snapshot.request)[threadIdx.x] =
        load_global(reinterpret_cast<const u32*>(s.requests + from) + threadIdx.x);
  if (threadIdx.x != 64) return;
  const int generated = s.lengths[from], finish = s.finish[from];
  snapshot.slot = from, snapshot.generated = generated;
  snapshot.finish = slot < 0 ? FINISH_IDLE : finish;
  snapshot.forced = UNFORCED;
}

// Returns the request's history followed by the first `count` pending tokens.
__device__ __forceinline__ History history_with(const DecoderState& s, int count) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  return {.stored = snapshot.row_rules(s).ids(),
          .appended = shared<PendingTokens>().tokens,
          .stored_count = snapshot.length(s),
          .appended_count = count};
}

// Returns the state of thinking after the nth pending token, counted from 1.
__device__ __noinline__ ThinkingState thinking_after(const DecoderState& s, ThinkingState state,
                                                     int n) {
  const ThinkingRules rules = shared<RequestSnapshot>().thinking_rules(s);
  return rules.after(state, history_with(s, n), s.text, s.vocab_size);
}
