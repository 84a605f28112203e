// The first half of a decode step, which changes no state. It samples from a row whose penalties
// and bans are applied as it is loaded.
#pragma once
#include "decoder/edits.cuh"
#include "decoder/grammar.cuh"
#include "sampling/sampler.cuh"

// Returns the snapshot's `forced` for the token after the first `drafted` pending tokens.
// `given` is the token that the step's caller gives, or UNFORCED.
__device__ __forceinline__ int forced_token(const DecoderState& s, int drafted, int given) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  if (snapshot.request.has_grammar)
    if (const int status = grammar_status(s, drafted)) return FAILED - status;
  if (given >= 0) return given < s.vocab_size ? given : FAILED - STATUS_BAD_PARAMETER;
  if (const int token = snapshot.row_rules(s).forced(snapshot.generated + drafted); token >= 0)
    return token;
  if (!snapshot.request.thinking.opener_count) return UNFORCED;
  ThinkingState state = snapshot.request.thinking.state;
#pragma unroll 1
  for (int n = 1; n <= drafted; ++n) state = thinking_after(s, state, n);
  const u32 token = snapshot.thinking_rules(s).forced(state, history_with(s, drafted));
  return token < s.vocab_size ? int(token) : UNFORCED;
}

// Stores `forced_token` in the snapshot. If a token is forced, the snapshot becomes that of a
// greedy request without edits, since the scan is then needed only for a raw logprob. The whole
// block calls this.
__device__ __noinline__ void find_forced(const DecoderState& s, int drafted, int given) {
  RequestSnapshot& snapshot = shared<RequestSnapshot>();
  __syncthreads();
  if (threadIdx.x == 0 && (snapshot.forced = forced_token(s, drafted, given)) != UNFORCED) {
    snapshot.request.filters = Filters::normalised(/*temperature=*/0, /*top_k=*/0, /*top_p=*/1,
                                                   /*min_p=*/0, /*vocab_size=*/1);
    snapshot.request.peaks_are_upper_bounds = false;
  }
  __syncthreads();
}

// Says whether the token after `drafted` drafts needs `find_forced`.
__device__ __forceinline__ bool may_be_forced(const RequestSnapshot& snapshot, int drafted) {
  const Request& request = snapshot.request;
  return (snapshot.generated + drafted < request.rules.forced_until) | request.is_guided;
}

// Returns the snapshot with which to draw the token after `drafted` drafts. The whole block calls
// this, after a barrier.
__device__ __forceinline__ RequestSnapshot snapshot_after(const DecoderState& s, int drafted) {
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  if (!(may_be_forced(snapshot, drafted) & (snapshot.tokens_left() > drafted))) return snapshot;
  find_forced(s, drafted, UNFORCED);
  return shared<RequestSnapshot>();
}

// Scans the row for the token after `drafted` drafts, which the Edits type must take into account.
// Every thread of the cluster calls this, and it returns true in the first block.
template <class Edits, class T>
__device__ __forceinline__ bool scan_request(const DecoderState& s, const RequestSnapshot& snapshot,
                                             int drafted, const Logits<T>& logits, Bitmask mask,
                                             const u32* own_bans, Cluster cluster) {
  const Request& request = snapshot.request;
  const Rules& rules = request.rules;
  const int step = snapshot.generated + drafted, logprobs = request.logprobs;
  const bool unforced = snapshot.forced == UNFORCED;
  const bool peaks_are_upper_bounds = request.peaks_are_upper_bounds;
  const bool bans = (mask.count >= 0) | rules.has_temporary_bans(step) | rules.has_permanent_bans;
  const bool edit_scan = unforced & (bans | (rules.marked & !peaks_are_upper_bounds));
  Edits& scanned = shared<Edits>();
  if (threadIdx.x == blockDim.x - 1) {
    const Edits edits{load_edits(s, snapshot, drafted, mask, own_bans)};
    const Noise noise{.seed = request.seed, .step = u64(step), .stream = 0};
    const int top = logprobs ? s.top_count : 0;
    shared<SampleJob>() = {.filters = request.filters,
                           .noise = noise,
                           .logprobs = logprobs,
                           .top_logprobs = top,
                           .rank = false,
                           .peaks_are_upper_bounds = peaks_are_upper_bounds};
    shared<Row<T, Edits>>() = {
        .logits = logits, .edits = edits, .edited = unforced && edits.active()};
    scanned = edits;
    if (peaks_are_upper_bounds) scanned.marks = {};
  }
  if (edit_scan) __syncthreads(), snapshot.row_rules(s).prefetch_state();
  const ScanOptions options = scan_options_for(request.filters, logprobs, peaks_are_upper_bounds);
  return scan_row(Row<T, const Edits&>{.logits = logits, .edits = scanned, .edited = edit_scan},
                  options, cluster);
}

// Replaces `sample_row` when the token is forced. The filtered distribution then holds only that
// token.
template <class R>
__device__ __noinline__ DrawResult take_forced(Cluster cluster) {
  cluster.await_summary();
  const SampleJob& job = shared<SampleJob>();
  const int forced = shared<RequestSnapshot>().forced;
  if (forced < 0) return {};
  const Key key = make_key(to_ordered(0), forced);
  const bool raw = job.logprobs == LOGPROBS_RAW;
  if (raw && job.top_logprobs && row_peak(shared<ScanSummary>().raw_tiles) > ORDERED_NEG_INF) {
    recompute_peaks<R>(to_ordered(INF) + 1);  // drops NaN, which is no error here
    return describe<R>({.key = key, .kept = {.threshold = MIN_FINITE_KEY}, .best = 0});
  }
  if (threadIdx.x == 0) {
    shared<LogprobDetails>() = {
        .rank = 1, .listed = !raw, .filtered = {.best = 0, .temperature = 1, .log_total = 0}};
    short_list()[0] = key;
  }
  __syncthreads();
  return {key};
}

// Draws the token, or takes the forced one. The whole first block calls this after `scan_request`.
template <class R>
__device__ __forceinline__ DrawResult draw_token(const DecoderState& s, Cluster cluster) {
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  snapshot.row_rules(s).prefetch_state();
  const DrawResult drawn =
      snapshot.forced != UNFORCED ? take_forced<R>(cluster) : sample_row<R>(cluster);
  // If the cluster's blocks saw different requests, the token may be any number, so it is checked.
  return {(drawn.key < MIN_FINITE_KEY) | (u32(drawn.token()) < s.vocab_size) ? drawn.key : 0};
}

// Returns the Status of a draw, or the code that took its place.
__device__ __forceinline__ int status_of(const RequestSnapshot& snapshot, DrawResult drawn) {
  return snapshot.forced < UNFORCED ? FAILED - snapshot.forced : drawn.status();
}

// Writes the logprobs that the request asks for, after a draw that succeeded. The whole block calls
// this.
template <class R>
__device__ __forceinline__ void write_records(const RequestSnapshot& snapshot,
                                              const LogprobArrays& to,
                                              i64 token_index, DrawResult drawn) {
  const SampleJob& job = shared<SampleJob>();
  if (!snapshot.request.logprobs || warp() > job.top_logprobs / 32) return;
  const bool unchecked = (snapshot.forced >= 0) & (snapshot.request.logprobs == LOGPROBS_RAW);
  write_logprobs<R>(
      job, drawn,
      [&](float logprob) {
        const bool absent = unchecked && !(ScannedRow<R>::row().logits.at(drawn.token()) > -INF);
        to.logprobs[token_index] = absent ? -INF : logprob;
      },
      [&](int index, int token, float logprob) {
        to.top_tokens[token_index * job.top_logprobs + index] = token;
        to.top_logprobs[token_index * job.top_logprobs + index] = logprob;
      });
}
