// The first half of a step, which changes no state: `sample` on a row whose penalties and bans are
// applied as it is loaded.
#pragma once
#include "decoder/snapshot.cuh"
#include "sampling/sampler.cuh"

// The token that must follow the first `drafted` ones of the PendingTokens, or -1.
__device__ __forceinline__ int forced_token(const DecoderState& s, int drafted) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  if (const int token = snapshot.row_rules(s).forced(snapshot.generated + drafted); token >= 0)
    return token;
  Thinking thinking = snapshot.request.thinking;
  if (!thinking.opener_count) return -1;
  const ThinkingMarkers markers{s.markers_of(snapshot.slot)};
#pragma unroll 1
  for (int n = 1; n <= drafted; ++n)
    thinking.opened_at = markers.opened_at(thinking, history_with(s, n));
  const u32 token = markers.forced(thinking, history_with(s, drafted));
  return token < s.vocab_size ? int(token) : -1;
}

// Finds whether that token is forced. If so, the RequestSnapshot becomes that of a greedy request without
// edits, since the scan is needed only for a raw logprob. The whole block calls it.
__device__ __noinline__ void find_forced(const DecoderState& s, int drafted) {
  RequestSnapshot& snapshot = shared<RequestSnapshot>();
  __syncthreads();
  if (threadIdx.x == 0 && (snapshot.forced = forced_token(s, drafted)) >= 0)
    snapshot.request.filters = Filters::normalised(0, 0, 1, 0, 1),
    snapshot.request.peaks_are_upper_bounds = false;
  __syncthreads();
}

// The RequestSnapshot for the token after `drafted` drafts. The whole block calls it, after a barrier.
__device__ __forceinline__ RequestSnapshot snapshot_after(const DecoderState& s, int drafted) {
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  const Request& request = snapshot.request;
  const bool may_force = snapshot.generated + drafted < request.rules.forced_until;
  if (!((may_force | (request.thinking.opener_count > 0)) & (snapshot.tokens_left() > drafted)))
    return snapshot;
  find_forced(s, drafted);
  return shared<RequestSnapshot>();
}

// Scans the row for the token after `drafted` drafts, which Edits must take into account.
// `own_bans` is a bitmap in place of the slot's, or null. Every thread of the cluster calls this; it
// returns as `scan_row` does.
template <class Edits, class T>
__device__ __forceinline__ bool scan_request(const DecoderState& s, const RequestSnapshot& snapshot,
                                             int drafted, const Logits<T>& logits, Bitmask mask,
                                             const u32* own_bans, Cluster cluster) {
  const Request& request = snapshot.request;
  const Rules& rules = request.rules;
  const int step = snapshot.generated + drafted, logprobs = request.logprobs;
  const bool unforced = snapshot.forced < 0,
             peaks_are_upper_bounds = request.peaks_are_upper_bounds;
  const bool bans = (mask.count >= 0) | rules.has_temporary_bans(step) | rules.restricted;
  const bool edit_scan = unforced & (bans | (rules.marked & !peaks_are_upper_bounds));
  Edits& scanned = shared<Edits>();
  if (threadIdx.x == blockDim.x - 1) {
    const RowRules row_rules = snapshot.row_rules(s);
    const Edits edits{row_rules.penalties(mask, own_bans ? own_bans : row_rules.bans(step))};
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

// In place of `sample_row`. The filtered distribution holds the forced token alone.
template <class R>
__device__ __noinline__ DrawResult take_forced(Cluster cluster) {
  cluster.await_summary();
  const SampleJob& job = shared<SampleJob>();
  const Key key = make_key(to_ordered(0), shared<RequestSnapshot>().forced);
  const bool raw = job.logprobs == LOGPROBS_RAW;
  if (raw && job.top_logprobs && row_peak(shared<ScanSummary>().raw_tiles) > ORDERED_NEG_INF) {
    recompute_peaks<R>(to_ordered(INF) + 1);  // NaN is no error here
    return find_logprob_details<R>({.key = key, .kept = {.threshold = MIN_FINITE_KEY}, .best = 0});
  }
  if (threadIdx.x == 0)
    shared<LogprobDetails>() = {.rank = 1,
                                .listed = !raw,
                                .filtered = {.best = 0, .temperature = 1, .log_total = 0}},
    short_list()[0] = key;
  __syncthreads();
  return {key};
}

// The whole first block calls this after `scan_request`.
template <class R>
__device__ __forceinline__ DrawResult draw_token(const DecoderState& s, Cluster cluster) {
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  snapshot.row_rules(s).prefetch_state();
  const DrawResult drawn = snapshot.forced >= 0 ? take_forced<R>(cluster) : sample_row<R>(cluster);
  // A cluster whose blocks saw different requests may have found anything.
  return {(drawn.key < MIN_FINITE_KEY) | (u32(drawn.token()) < s.vocab_size) ? drawn.key : 0};
}

// Writes what the request asks to know about a token that was found. The whole block calls it.
template <class R>
__device__ __forceinline__ void write_records(const RequestSnapshot& snapshot, const Records& to,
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
