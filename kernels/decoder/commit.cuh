// The second half of a step: the tokens of the block's Run join the slot's output.
#pragma once
#include "decoder/turn.cuh"

// How a request stands after some tokens of the Run.
struct Verdict {
  int count, finish;
  u32 strings;  // this lane's part of the Automaton's state
  int opened_at;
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

// Goes through `count` tokens of the Run, or up to one that ends the request. It changes nothing.
// A warp calls as one.
__device__ __forceinline__ Verdict judge(const DecoderState& s, int count) {
  const Turn& turn = shared<Turn>();
  const Request& request = turn.request;
  Thinking thinking = request.thinking;
  u32 strings = request.has_strings ? s.automata[turn.slot].state[lane()] : 0;
  int n = 0, finish = FINISH_RUNNING;
#pragma unroll 1
  while (n < count && finish == FINISH_RUNNING) {
    const int token = shared<Run>().tokens[n++];
    bool stopped = request.stop_count && ends_with_stop(s, history_with(s, n));
    if (request.has_strings) {
      const StringMatch match = match_token(s.automata[turn.slot], strings, s.text, token);
      strings = match.state, stopped |= match.completed;
    }
    if (thinking.opener_count)
      thinking.opened_at = Markers{s.markers_of(turn.slot)}.opened_at(thinking, history_with(s, n));

    if (__ballot_sync(~0u, assigned(s).ends(token, lane(), 32))) finish = FINISH_END;
    else if (stopped && turn.generated + n >= request.rules.min_new) finish = FINISH_STOP;
    else if (n >= room_left(s)) finish = FINISH_LENGTH;
  }
  return {n, finish, strings, thinking.opened_at};
}

// Stores a verdict. `status` is that of the row after its tokens. The warp that judged calls it.
__device__ __forceinline__ void store_verdict(const DecoderState& s, const Verdict& verdict,
                                              int status) {
  const Turn& turn = shared<Turn>();
  const int slot = turn.slot;
  if (turn.request.has_strings) s.automata[slot].state[lane()] = verdict.strings;
  if (lane()) return;
  if (turn.request.thinking.opener_count) s.requests[slot].thinking.opened_at = verdict.opened_at;
  if (verdict.finish != FINISH_RUNNING) s.running[slot] = false, s.finish[slot] = verdict.finish;
  else if (status) s.running[slot] = false, s.finish[slot] = FINISH_ERROR, s.status[slot] = status;
}

// Appends `count` tokens of the Run, at least one, and prepares the next one's marks and bans. The
// whole block calls it. Counting and storing start in warps of their own, so that their latencies
// overlap.
__device__ __forceinline__ void append(const DecoderState& s, int count) {
  const Turn& turn = shared<Turn>();
  const RuledRow ruled = assigned(s);
  const int* tokens = shared<Run>().tokens;
  if (const u32 n = threadIdx.x - 32; n < count && ruled.rules.marked) {
    int earlier = 0, times = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      if (tokens[i] == tokens[n]) ++times, earlier += i < n;
    if (!earlier) ruled.penalties({}, nullptr).count(tokens[n], times);
  }
  if (const u32 n = (threadIdx.x - 64) % 128; n < count && threadIdx.x < 128) {
    s.tokens[ruled.slot * s.max_length + turn.generated + n] = tokens[n];
    ruled.ids()[turn.length() + n] = tokens[n];
    if (n == count - 1)
      s.last_tokens[turn.slot] = tokens[n], s.lengths[turn.slot] = turn.generated + count;
  }
  if (ruled.rules.bans_by_history()) ruled.write_bans(history_with(s, count), ruled.allowed());
}
static_assert(32 + MAX_DRAFTS < 128, "the smallest block has 128 threads");
