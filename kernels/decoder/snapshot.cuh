// A block's request. It is read into shared memory once, where it costs no register, and where all
// threads see the same even while another stream starts or cancels it.
//
// Code that every step runs works on a copy of the RequestSnapshot. The fields that it uses are then loaded
// together, where each test of a shared one would add a load's latency.
#pragma once
#include "decoder/state.cuh"

struct alignas(16) RequestSnapshot {
  Request request;
  int slot, generated, finish;
  int forced;  // the next token, or -1

  // How many more tokens the request may generate: 0 or fewer unless it is running.
  __device__ int tokens_left() const {
    return (finish == FINISH_RUNNING) * (request.rules.max_new - generated);
  }

  // The ids in prompt and output. The bound holds even if the two are of different requests.
  __device__ int length(const DecoderState& s) const {
    return min(request.rules.prompt_length + generated, s.max_length);
  }

  __device__ RowRules row_rules(const DecoderState& s) const {
    return {.rules = request.rules, .store = s.store, .slot = slot, .row = slot};
  }
};

// Tokens that follow the slot's output: drafts, or what is being committed.
struct PendingTokens {
  int count;
  int tokens[MAX_DRAFTS + 1];
};

// The row's slot, or -1 if it has none, or if an earlier row names the same one. The whole block
// calls it. A map of over COMPARED_ROWS rows has been through `resolve_slots`.
__device__ __forceinline__ int slot_of(const DecoderState& s, const Array& slots, int row) {
  if (!slots.data) return row;
  const i64 slot = slots.integer(row);
  bool taken = slot < 0 || slot >= s.batch_size;
#pragma unroll 1
  for (int other = threadIdx.x; other < row && row < COMPARED_ROWS; other += blockDim.x)
    taken |= slots.integer(other) == slot;
  return __syncthreads_or(taken) ? -1 : slot;
}

// Starts to fill `shared<RequestSnapshot>()`. The whole block calls it, and then passes a barrier.
__device__ __forceinline__ void load_snapshot(const DecoderState& s, int slot) {
  RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const int from = max(slot, 0);
  if (threadIdx.x < sizeof(Request) / 4)
    reinterpret_cast<u32*>(&snapshot.request)[threadIdx.x] =
        load_global(reinterpret_cast<const u32*>(s.requests + from) + threadIdx.x);
  if (threadIdx.x != 64) return;
  const int generated = s.lengths[from], finish = s.finish[from];
  snapshot.slot = from, snapshot.generated = generated,
  snapshot.finish = slot < 0 ? FINISH_IDLE : finish;
  snapshot.forced = -1;
}

// With the first `count` tokens of the block's PendingTokens.
__device__ __forceinline__ History history_with(const DecoderState& s, int count) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  return {.stored = snapshot.row_rules(s).ids(),
          .appended = shared<PendingTokens>().tokens,
          .stored_count = snapshot.length(s),
          .appended_count = count};
}
