// The first half of a step, which changes no state: `sample` on a row whose penalties and bans are
// applied as it is loaded.
#pragma once
#include "decoder/turn.cuh"
#include "sampling/sampler.cuh"

// The token that must follow the first `drafted` ones of the Run, or -1.
__device__ __forceinline__ int forced_token(const DecoderState& s, int drafted) {
  const Turn& turn = shared<Turn>();
  if (const int token = turn.ruled(s).forced(turn.generated + drafted); token >= 0) return token;
  Thinking thinking = turn.request.thinking;
  if (!thinking.opener_count) return -1;
  const Markers markers{s.markers_of(turn.slot)};
#pragma unroll 1
  for (int n = 1; n <= drafted; ++n)
    thinking.opened_at = markers.opened_at(thinking, history_with(s, n));
  const u32 token = markers.forced(thinking, history_with(s, drafted));
  return token < s.vocab_size ? int(token) : -1;
}

// Finds whether that token is forced. If so, the Turn becomes that of a greedy request without
// edits, since the scan is needed only for a raw logprob. The whole block calls it.
__device__ __noinline__ void find_forced(const DecoderState& s, int drafted) {
  Turn& turn = shared<Turn>();
  __syncthreads();
  if (threadIdx.x == 0 && (turn.forced = forced_token(s, drafted)) >= 0)
    turn.request.filters = Filters::normalised(0, 0, 1, 0, 1), turn.request.high_peaks = false;
  __syncthreads();
}

// The Turn for the token after `drafted` drafts. The whole block calls it, after a barrier.
__device__ __forceinline__ Turn turn_after(const DecoderState& s, int drafted) {
  const Turn turn = shared<Turn>();
  const Request& request = turn.request;
  const bool may_force = turn.generated + drafted < request.rules.forced_until;
  if (!((may_force | (request.thinking.opener_count > 0)) & (turn.room() > drafted))) return turn;
  find_forced(s, drafted);
  return shared<Turn>();
}

// Scans the row for the token after `drafted` drafts, which Edits must take into account.
// `own_bans` is a bitmap in place of the slot's, or null. Every thread of the team calls this; it
// returns as `scan_row` does.
template <class Edits, class T>
__device__ __forceinline__ bool scan_turn(const DecoderState& s, const Turn& turn, int drafted,
                                          const Logits<T>& logits, Bitmask mask,
                                          const u32* own_bans, Team team) {
  const Request& request = turn.request;
  const Rules& rules = request.rules;
  const int step = turn.generated + drafted, logprobs = request.logprobs;
  const bool free = turn.forced < 0, high_peaks = request.high_peaks;
  const bool bans = (mask.count >= 0) | rules.bans_for_now(step) | rules.restricted;
  const bool edit_scan = free & (bans | (rules.marked & !high_peaks));
  Edits& scanned = shared<Edits>();
  if (threadIdx.x == blockDim.x - 1) {
    const RuledRow ruled = turn.ruled(s);
    const Edits edits{ruled.penalties(mask, own_bans ? own_bans : ruled.bans(step))};
    const Noise noise{request.seed, u64(step), 0};
    const int top = logprobs ? s.top_count : 0;
    shared<Job>() = {request.filters, noise, logprobs, top, false, high_peaks};
    shared<Row<T, Edits>>() = {logits, edits, free && edits.active()};
    scanned = edits;
    if (high_peaks) scanned.marks = {};
  }
  if (edit_scan) __syncthreads(), turn.ruled(s).prefetch_state();
  const Wanted wanted = wanted_for(request.filters, logprobs, high_peaks);
  return scan_row(Row<T, const Edits&>{logits, scanned, edit_scan}, wanted, team);
}

// In place of `sample_row`. The filtered distribution holds the forced token alone.
template <class R>
__device__ __noinline__ Drawn take_forced(Team team) {
  team.await_summary();
  const Job& job = shared<Job>();
  const Key key = make_key(level_of(0), shared<Turn>().forced);
  const bool raw = job.logprobs == LOGPROBS_RAW;
  if (raw && job.top_logprobs && row_peak(shared<Summary>().raw_tiles) > ABSENT) {
    refresh_peaks<R>(level_of(INF) + 1);  // NaN is no error here
    return describe<R>({key, {WORST}, 0});
  }
  if (threadIdx.x == 0) shared<Details>() = {1, !raw, {0, 1, 0}}, short_list()[0] = key;
  __syncthreads();
  return {key};
}

// The whole first block calls this after `scan_turn`.
template <class R>
__device__ __forceinline__ Drawn draw_turn(const DecoderState& s, Team team) {
  const Turn turn = shared<Turn>();
  turn.ruled(s).prefetch_state();
  const Drawn drawn = turn.forced >= 0 ? take_forced<R>(team) : sample_row<R>(team);
  // A team whose blocks saw different requests may have found anything.
  return {(drawn.key < WORST) | (u32(drawn.token()) < s.vocab_size) ? drawn.key : 0};
}

// Writes what the request asks to know about a token that was found. The whole block calls it.
template <class R>
__device__ __forceinline__ void write_records(const Turn& turn, const Records& to, i64 cell,
                                              Drawn drawn) {
  const Job& job = shared<Job>();
  if (!turn.request.logprobs || warp() > job.top_logprobs / 32) return;
  const bool unchecked = (turn.forced >= 0) & (turn.request.logprobs == LOGPROBS_RAW);
  write_logprobs<R>(
      job, drawn,
      [&](float logprob) {
        const bool absent = unchecked && !(Tokens<R>::row().logits.at(drawn.token()) > -INF);
        to.logprobs[cell] = absent ? -INF : logprob;
      },
      [&](int index, int token, float logprob) {
        to.top_tokens[cell * job.top_logprobs + index] = token;
        to.top_logprobs[cell * job.top_logprobs + index] = logprob;
      });
}
