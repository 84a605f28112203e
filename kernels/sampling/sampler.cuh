// One row from logits to token and logprobs: what `sample` and the decode step have in common.
#pragma once
#include "sampling/logprobs.cuh"

__device__ __forceinline__ Wanted wanted_for(const Filters& filters, int logprobs,
                                             bool high_peaks) {
  const bool greedy = filters.top_k == 1, shares = !greedy || logprobs || high_peaks;
  return {filters.short_list() ? 0 : filters.scale, logprobs == LOGPROBS_RAW, greedy, shares};
}

template <class R>
__device__ __forceinline__ Drawn with_details(Choice choice) {
  const Job& job = shared<Job>();
  const bool wanted = job.logprobs == LOGPROBS_FILTERED || job.rank || job.top_logprobs;
  return choice.key >= WORST && wanted ? describe<R>(choice) : Drawn{choice.key};
}

// The rarer courses run to their end out of line, so that the kernel holds nothing across them.
template <class R>
__device__ __noinline__ Drawn after_rejection(float best) {
  const Job& job = shared<Job>();
  return with_details<R>(
      first_kept<R>(job.filters, best, job.noise, job.logprobs == LOGPROBS_FILTERED));
}

// The whole first block calls this after `scan_row`.
template <class R>
__device__ __forceinline__ Drawn sample_row(Team team) {
  const Job& job = shared<Job>();
  const Filters& filters = job.filters;
  Variates variates;
  if (proposes(filters)) variates = variates_for(job.noise, warp());
  const bool bare = !(filters.any() | job.logprobs);  // found early, while the team is awaited
  team.await_summary();

  const Tiles& tiles = shared<Summary>().tiles;
  const u32 peak = row_peak(tiles);
  if (const int status = row_status(filters, peak)) return {Key(status)};

  const float best = value_at(peak);
  Choice choice{};
  if (filters.top_k == 1) {
    const u32 id = row_peak_id(tiles, peak);
    const R& row = Tokens<R>::row();
    if (id < row.logits.size && (!job.high_peaks || level_of(row.at(id)) == peak))
      choice = {make_key(peak, id), {make_key(peak, id)}, best};
  }
  if (!filters.short_list()) {
    const Key first = first_proposal<R>(filters, best, job.noise, variates);
    if (bare) return {first};
    if (filters.any() && (job.logprobs == LOGPROBS_FILTERED ||
                          !plainly_kept(filters, {best, filters.scale}, first)))
      return after_rejection<R>(best);
    choice = {first, {filters.edge_at(0, best)}, best};
  } else if (!choice.key) {
    const int listed = list_best<R>(best, filters.top_k, job.high_peaks);
    if (!listed) return {STATUS_NO_CANDIDATE};  // a penalty overflowed
    choice = draw_from_list(listed, filters, job.noise);
  }
  return with_details<R>(choice);
}
