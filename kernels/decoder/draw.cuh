// The first half of a step, which changes no state: `sample` on a row whose penalties and bans are
// applied as it is loaded.
#pragma once
#include "decoder/turn.cuh"
#include "sampling/sampler.cuh"

// The token that must follow the first `drafted` ones of the Run, or -1.
__device__ __noinline__ int forced_token(const DecoderState& s, int drafted) {
  const Turn& turn = shared<Turn>();
  if (const int token = assigned(s).forced(turn.generated + drafted); token >= 0) return token;
  Thinking thinking = turn.request.thinking;
  if (!thinking.opener_count) return -1;
  const Markers markers{s.markers_of(turn.slot)};
#pragma unroll 1
  for (int n = 1; n <= drafted; ++n)
    thinking.opened_at = markers.opened_at(thinking, history_with(s, n));
  const u32 token = markers.forced(thinking, history_with(s, drafted));
  return token < s.vocab_size ? int(token) : -1;
}

// Scans the row for the token after `drafted` drafts, which Edits must take into account. `bans` is
// that token's bitmap or null. Every thread of the team calls it; it returns as `scan_row` does.
template <class Edits, class T>
__device__ __forceinline__ bool scan_turn(const DecoderState& s, const Logits<T>& logits,
                                          Bitmask mask, const u32* bans, int drafted, Team team) {
  Turn& turn = shared<Turn>();
  const Request& request = turn.request;
  const Rules& rules = request.rules;
  const int step = turn.generated + drafted, logprobs = request.logprobs;
  bool forced = step < rules.forced_until || request.thinking.opener_count;
  if (forced)
    forced = __syncthreads_or(threadIdx.x == 0 && (turn.forced = forced_token(s, drafted)) >= 0);

  // A forced token needs the scan only for its raw logprob.
  const Filters filters = forced ? Filters::normalised(0, 0, 1, 0, 1) : request.filters;
  const bool high_peaks = !forced && rules.marked && !rules.fines.may_raise && filters.short_list();
  const bool edit_scan = !forced && (mask.count >= 0 || bans || (rules.marked && !high_peaks));
  Edits& scanned = shared<Edits>();
  if (threadIdx.x == blockDim.x - 1) {
    const Noise noise{request.seed, u64(step), 0};
    shared<Job>() = {filters, noise, logprobs, logprobs ? s.top_count : 0, false, high_peaks};
    scanned = Edits{assigned(s).penalties(mask, bans)};
    shared<Row<T, Edits>>() = {logits, scanned, !forced && scanned.active()};
    if (high_peaks) scanned.marks = {};
  }
  if (edit_scan) __syncthreads(), assigned(s).prefetch_state();
  const Wanted wanted = wanted_for(filters, logprobs, high_peaks);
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
    return describe<R>({key, WORST, 0});
  }
  if (threadIdx.x == 0) shared<Details>() = {1, !raw, {0, 1, 0}}, short_list()[0] = key;
  __syncthreads();
  return {key};
}

// The whole first block calls this after `scan_turn`.
template <class R>
__device__ __forceinline__ Drawn draw_turn(const DecoderState& s, Team team) {
  assigned(s).prefetch_state();
  const Drawn drawn = shared<Turn>().forced >= 0 ? take_forced<R>(team) : sample_row<R>(team);
  // A team whose blocks saw different requests may have found anything.
  return drawn.status() || u32(drawn.token()) < s.vocab_size ? drawn : Drawn{STATUS_NO_CANDIDATE};
}

// Writes what the request asks to know about a token that was found. The whole block calls it.
template <class R>
__device__ __forceinline__ void write_records(const Records& to, i64 cell, Drawn drawn) {
  const Job& job = shared<Job>();
  if (!job.logprobs || warp() > job.top_logprobs / 32) return;
  write_logprobs<R>(
      job, drawn,
      [&](float logprob) {
        const bool absent = shared<Turn>().forced >= 0 && job.logprobs == LOGPROBS_RAW &&
                            !(Tokens<R>::row().logits.at(drawn.token()) > -INF);
        to.logprobs[cell] = absent ? -INF : logprob;
      },
      [&](int index, int token, float logprob) {
        to.top_tokens[cell * job.top_logprobs + index] = token;
        to.top_logprobs[cell * job.top_logprobs + index] = logprob;
      });
}
