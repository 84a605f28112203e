// A penalty window. The marks (rules/penalties.cuh) describe only the ids inside it, so each new
// token also takes the oldest id out of them.
#pragma once
#include "decoder/snapshot.cuh"

// The ids that the pending tokens push out of the window, oldest first. An entry is -1 if there is
// no such id, or if it is in the prompt and occurs there again later.
struct LeavingIds {
  int count;
  int first_generated;  // from this entry on, the ids belong to the output
  int ids[MAX_DRAFTS + 1];

  __device__ CountChange change_of(int id) const {
    CountChange change{};
#pragma unroll 1
    for (int n = 0; n < count; ++n)
      if (ids[n] == id) change.by -= n >= first_generated, change.has_left = true;
    return change;
  }
};

// Fills `shared<LeavingIds>()` for the first `count` pending tokens. The whole block calls this. It
// ends with a barrier.
__device__ __noinline__ void find_leaving(const DecoderState& s, int count) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  LeavingIds& leaving = shared<LeavingIds>();
  const History history = history_with(s, count);
  const int first = history.stored_count - snapshot.request.window;
  const int prompt_length = min(snapshot.request.rules.prompt_length, history.stored_count);
  const int own = first + threadIdx.x;
  u32 id = threadIdx.x < count && own >= 0 ? history[own] : ~0u;

  const int skipped = max(first, 0) & ~3;
  const History prompt{.stored = history.stored + skipped, .stored_count = prompt_length - skipped};
#pragma unroll 1
  for (int index = max(first, 0); index < min(first + count, prompt_length); ++index) {
    bool recurs = false;
    prompt.for_each_index_of(history[index], [&](int i) { recurs |= skipped + i > index; });
    if (__syncthreads_or(recurs) && index == own) id = ~0u;
  }
  if (threadIdx.x < count) leaving.ids[threadIdx.x] = id < s.vocab_size ? int(id) : -1;
  if (threadIdx.x == 0) leaving.count = count, leaving.first_generated = prompt_length - first;
  __syncthreads();
}

// Takes out of the marks what `count` pending tokens push out of the window. The whole block calls
// this, once it has added those tokens to the marks.
__device__ __forceinline__ void slide_window(const DecoderState& s, int count) {
  find_leaving(s, count);
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const LeavingIds& leaving = shared<LeavingIds>();
  const int n = threadIdx.x, id = n < count ? leaving.ids[n] : -1;
  // A window comes without marks only in a mix of two requests' fields.
  if (id < 0 || !snapshot.request.rules.marked) return;
#pragma unroll 1
  for (int earlier = 0; earlier < n; ++earlier)
    if (leaving.ids[earlier] == id) return;
  const PenaltyEdits edits = snapshot.row_rules(s).penalties({}, nullptr);
  edits.remove_count(id, -leaving.change_of(id).by, snapshot.request.has_dry ? MARK_DRY : 0);
}
