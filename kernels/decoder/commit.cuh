// The second half of a decode step, which appends the block's PendingTokens to the slot's output
// and checks whether they end the request.
#pragma once
#include "decoder/grammar.cuh"
#include "decoder/window.cuh"

// The state of matching stop sequences, stop strings and thinking markers, after some of the
// pending tokens. Only a request with `has_matchers` has any of those.
struct MatchState {
  u32 strings;  // this lane's part of the Automaton's state
  ThinkingState thinking;
  bool stopped;
};

// How many of the pending tokens count, and the request's Finish code and MatchState after them.
struct StopResult {
  int count, finish;
  MatchState match_state;
};

// Says whether the history ends with a stop sequence that begins at index `first` or later. The
// whole warp calls this.
__device__ __forceinline__ bool ends_with_stop(const DecoderState& s, const History& history,
                                               int first) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const Phrases stops{s.stops_of(snapshot.slot)};
  bool found = false;
#pragma unroll 1
  for (int i = lane(); i < snapshot.request.stop_count; i += 32)
    if (const PhraseId id = stops.at(i); id.last() && id.before() < history.size() - first)
      found |= history.ends_with(stops, i + 1, id.before() + 1);
  return __ballot_sync(~0u, found);
}

// Advances the MatchState over the nth pending token, counted from 1. The whole warp calls this.
__device__ __noinline__ MatchState watch_token(const DecoderState& s, MatchState match_state,
                                               int n) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const Request& request = snapshot.request;
  const History history = history_with(s, n);
  int first = request.rules.prompt_length;  // no stop may begin before this index
  if (request.thinking.opener_count) {
    const ThinkingState thinking = match_state.thinking =
        thinking_after(s, n == 1 ? request.thinking.state : match_state.thinking, n);
    if (request.thinking.hides_stops)
      first = max(first, thinking.opened_at ? history.size() : thinking.closed_at);
  }
  match_state.stopped = request.stop_count && ends_with_stop(s, history, first);
  if (request.has_strings) {
    const Automaton& automaton = s.automata[snapshot.slot];
    const u32 state = n == 1 ? automaton.state[lane()] : match_state.strings;
    StringMatch match{};
    if (first < history.size())
      match = match_token(automaton, state, s.text, history.appended[n - 1]);
    match_state.strings = match.state, match_state.stopped |= match.completed;
  }
  match_state.stopped &= snapshot.generated + n >= request.rules.min_new;
  return match_state;
}

// Checks `count` pending tokens in order, up to the first that ends the request. It writes nothing.
// The whole warp calls this.
__device__ __forceinline__ StopResult check_stops(const DecoderState& s,
                                                  const RequestSnapshot& snapshot, int count) {
  const int* end_ids = snapshot.row_rules(s).end_ids();
  const int end_count = snapshot.request.rules.end_count;
  static_assert(MAX_END_IDS == 64);
  const int low = lane() < end_count ? end_ids[lane()] : -1;
  const int high = lane() + 32 < end_count ? end_ids[lane() + 32] : -1;
  StopResult stop{.count = 0, .finish = FINISH_RUNNING};
#pragma unroll 1
  while (stop.count < count && stop.finish == FINISH_RUNNING) {
    const int token = shared<PendingTokens>().tokens[stop.count++];
    if (snapshot.request.has_matchers)
      stop.match_state = watch_token(s, stop.match_state, stop.count);
    if (stop.count >= snapshot.tokens_left()) stop.finish = FINISH_LENGTH;
    if (stop.match_state.stopped) stop.finish = FINISH_STOP;
    if (__ballot_sync(~0u, (token == low) | (token == high))) stop.finish = FINISH_END;
  }
  return stop;
}

// The part of `store_stop_result` for a request with a grammar. Returns the Status that is left to
// store. One thread calls this.
__device__ __noinline__ int store_receipt(const DecoderState& s, int count, int finish,
                                          int status) {
  const int slot = shared<RequestSnapshot>().slot;
  if (status == NOT_REACHED) status = STATUS_OK;
  const bool ended = finish != FINISH_RUNNING || status != STATUS_OK;
  if (count || ended)
    write_receipt(s, slot, s.grammars.loaded[slot].ticket, ended, count,
                  count ? shared<PendingTokens>().tokens[count - 1] : 0);
  if (status != GRAMMAR_COMPLETE) return status;
  s.running[slot] = false, s.finish[slot] = FINISH_COMPLETE;
  return STATUS_OK;
}

// Stores a StopResult in the slot. `status` is that of the row of logits that follows the counted
// tokens. The warp that called `check_stops` calls this.
__device__ __forceinline__ void store_stop_result(const DecoderState& s,
                                                  const RequestSnapshot& snapshot,
                                                  const StopResult& stop, int status) {
  const int slot = snapshot.slot;
  if (snapshot.request.has_matchers) {
    const Request& request = shared<RequestSnapshot>().request;
    if (stop.count && request.has_strings)
      s.automata[slot].state[lane()] = stop.match_state.strings;
    if (stop.count && !lane()) s.requests[slot].thinking.state = stop.match_state.thinking;
    if (request.has_grammar && !lane()) status = store_receipt(s, stop.count, stop.finish, status);
  }
  const bool ended = stop.finish != FINISH_RUNNING;
  if ((lane() > 0) | !(ended | (status != STATUS_OK))) return;
  s.running[slot] = false, s.finish[slot] = ended ? stop.finish : FINISH_ERROR;
  if (!ended) s.status[slot] = status;
}

// Writes the bans and the DRY table for the token after `count` pending tokens, if the request has
// any. The whole block calls this.
__device__ __forceinline__ void search_history(const DecoderState& s, int count, TokenBitmap bans,
                                               int dry_position) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const History history = history_with(s, count);
  const RowRules row_rules = snapshot.row_rules(s);
  if (snapshot.request.has_dry)
    write_dry_table(s.dry_of(snapshot.slot), history, dry_position, row_rules.marks());
  if (row_rules.rules.bans_by_history()) row_rules.write_bans(history, bans);
}

// Prepares the next step of a request with `follows_history`. The whole block calls this, after
// `append`.
__device__ __noinline__ void follow_history(const DecoderState& s, int count) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  if (snapshot.request.window < FOREVER) slide_window(s, count);
  search_history(s, count, snapshot.row_rules(s).allowed(), 0);
}

// Appends `count` pending tokens to the output, and counts them in the marks. The whole block calls
// this. Counting and storing start in different warps, so that their latencies overlap.
__device__ __forceinline__ void append(const DecoderState& s, const RequestSnapshot& snapshot,
                                       int count) {
  const RowRules row_rules = snapshot.row_rules(s);
  const int* tokens = shared<PendingTokens>().tokens;
  if (const u32 n = threadIdx.x - 32; (n < count) & row_rules.rules.marked) {
    int earlier = 0, times = 1;
#pragma unroll 1
    for (int i = 0; count > 1 && i < count; ++i)
      if (i != n && tokens[i] == tokens[n]) ++times, earlier += i < n;
    if (!earlier) row_rules.penalties({}, nullptr).add_count(tokens[n], times);
  }
  if (const u32 n = (threadIdx.x - 64) % 128; (n < count) & (threadIdx.x < 128)) {
    const int token = tokens[n];
    s.tokens[row_rules.slot * s.max_length + snapshot.generated + n] = token;
    const int index = min(snapshot.length(s) + int(n), s.max_length - 1);
    s.history[row_rules.slot * s.max_length + index] = row_rules.ids()[index] = token;
    if (n == count - 1)
      s.last_tokens[snapshot.slot] = token, s.lengths[snapshot.slot] = snapshot.generated + count;
  }
}
static_assert(32 + MAX_DRAFTS < 128, "the smallest block has 128 threads");
