// The second half of a step: the tokens of the block's Run join the slot's output.
#pragma once
#include "decoder/turn.cuh"

// What a `watched` request keeps track of, as of some token of the Run.
struct Watch {
  u32 strings;  // this lane's part of the Automaton's state
  int opened_at;
  bool stopped;
};

// How a request stands after some tokens of the Run.
struct Verdict {
  int count, finish;
  Watch watch;
};

// A warp calls as one. A stop sequence cannot begin in the prompt.
__device__ __forceinline__ bool ends_with_stop(const DecoderState& s, const History& history) {
  const Turn& turn = shared<Turn>();
  const Phrases stops{s.stops_of(turn.slot)};
  const int generated = history.size() - turn.request.rules.prompt_length;
  bool found = false;
#pragma unroll 1
  for (int i = lane(); i < turn.request.stop_count; i += 32)
    if (const PhraseId id = stops.at(i); id.last() && id.before() < generated)
      found |= history.ends_with(stops, i + 1, id.before() + 1);
  return __ballot_sync(~0u, found);
}

// Moves past the Run's nth token, counted from 1. A warp calls as one.
__device__ __noinline__ Watch watch_token(const DecoderState& s, Watch watch, int n) {
  const Turn& turn = shared<Turn>();
  const Request& request = turn.request;
  const History history = history_with(s, n);
  watch.stopped = request.stop_count && ends_with_stop(s, history);
  if (request.has_strings) {
    const Automaton& automaton = s.automata[turn.slot];
    const u32 state = n == 1 ? automaton.state[lane()] : watch.strings;
    const StringMatch match = match_token(automaton, state, s.text, history.recent[n - 1]);
    watch.strings = match.state, watch.stopped |= match.completed;
  }
  if (Thinking thinking = request.thinking; thinking.opener_count) {
    if (n > 1) thinking.opened_at = watch.opened_at;
    watch.opened_at = Markers{s.markers_of(turn.slot)}.opened_at(thinking, history);
  }
  watch.stopped &= turn.generated + n >= request.rules.min_new;
  return watch;
}

// Goes through `count` tokens of the Run, or up to one that ends the request. It changes nothing.
// A warp calls as one.
__device__ __forceinline__ Verdict judge(const DecoderState& s, const Turn& turn, int count) {
  const int* end_ids = turn.ruled(s).end_ids();
  const int end_count = turn.request.rules.end_count;
  static_assert(MAX_END_IDS == 64);
  const int low = lane() < end_count ? end_ids[lane()] : -1;
  const int high = lane() + 32 < end_count ? end_ids[lane() + 32] : -1;
  Verdict v{0, FINISH_RUNNING, {}};
#pragma unroll 1
  while (v.count < count && v.finish == FINISH_RUNNING) {
    const int token = shared<Run>().tokens[v.count++];
    if (turn.request.watched) v.watch = watch_token(s, v.watch, v.count);
    if (v.count >= turn.room()) v.finish = FINISH_LENGTH;
    if (v.watch.stopped) v.finish = FINISH_STOP;
    if (__ballot_sync(~0u, (token == low) | (token == high))) v.finish = FINISH_END;
  }
  return v;
}

// Stores a verdict. `status` is that of the row after its tokens. The warp that judged calls it.
__device__ __forceinline__ void store_verdict(const DecoderState& s, const Turn& turn,
                                              const Verdict& v, int status) {
  const int slot = turn.slot;
  if (turn.request.watched & (v.count > 0)) {
    if (shared<Turn>().request.has_strings) s.automata[slot].state[lane()] = v.watch.strings;
    if (lane() == 0) s.requests[slot].thinking.opened_at = v.watch.opened_at;
  }
  const bool ended = v.finish != FINISH_RUNNING;
  if ((lane() > 0) | !(ended | (status != STATUS_OK))) return;
  s.running[slot] = false, s.finish[slot] = ended ? v.finish : FINISH_ERROR;
  if (!ended) s.status[slot] = status;
}

// The bans after `count` tokens of the Run. The whole block calls it.
__device__ __noinline__ void write_bans_after(const DecoderState& s, int count, Allowed to) {
  shared<Turn>().ruled(s).write_bans(history_with(s, count), to);
}

// The slot's own, for its next step.
__device__ __forceinline__ void renew_bans(const DecoderState& s, int count) {
  write_bans_after(s, count, shared<Turn>().ruled(s).allowed());
}

// Appends `count` tokens of the Run, and counts them in the marks. The whole block calls it.
// Counting and storing start in warps of their own, so that their latencies overlap.
__device__ __forceinline__ void append(const DecoderState& s, const Turn& turn, int count) {
  const RuledRow ruled = turn.ruled(s);
  const int* tokens = shared<Run>().tokens;
  if (const u32 n = threadIdx.x - 32; (n < count) & ruled.rules.marked) {
    int earlier = 0, times = 1;
#pragma unroll 1
    for (int i = 0; count > 1 && i < count; ++i)
      if (i != n && tokens[i] == tokens[n]) ++times, earlier += i < n;
    if (!earlier) ruled.penalties({}, nullptr).count(tokens[n], times);
  }
  if (const u32 n = (threadIdx.x - 64) % 128; (n < count) & (threadIdx.x < 128)) {
    const int token = tokens[n];
    s.tokens[ruled.slot * s.max_length + turn.generated + n] = token;
    ruled.ids()[min(turn.length(s) + int(n), s.max_length - 1)] = token;
    if (n == count - 1) s.last_tokens[turn.slot] = token, s.lengths[turn.slot] = turn.generated + count;
  }
}
static_assert(32 + MAX_DRAFTS < 128, "the smallest block has 128 threads");
