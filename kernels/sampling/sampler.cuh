// Takes one row from logits to a token and its logprobs. `sample` and the decode step share this.
#pragma once
#include "sampling/logprobs.cuh"

// Chooses what the scan must find for these filters and logprobs.
__device__ __forceinline__ ScanOptions scan_options_for(const Filters& filters, int logprobs,
                                                        bool peaks_are_upper_bounds) {
  const bool greedy = filters.top_k == 1, shares = !greedy || logprobs || peaks_are_upper_bounds;
  return {.scale = filters.uses_short_list() ? 0 : filters.scale,
          .raw_sums = logprobs == LOGPROBS_RAW,
          .greedy = greedy,
          .share_peaks = shares};
}

// Finishes a draw, and finds the LogprobDetails if the job needs them.
template <class R>
__device__ __forceinline__ DrawResult with_details(Choice choice) {
  const SampleJob& job = shared<SampleJob>();
  const bool wanted = job.logprobs == LOGPROBS_FILTERED || job.rank || job.top_logprobs;
  return choice.key >= MIN_FINITE_KEY && wanted ? describe<R>(choice) : DrawResult{choice.key};
}

// Continues a draw whose first proposal may be rejected. Rare paths like this one run to their end
// without being inlined, so that the kernel keeps no value in a register across them.
template <class R>
__device__ __noinline__ DrawResult after_rejection(float best) {
  const SampleJob& job = shared<SampleJob>();
  return with_details<R>(
      first_kept<R>(job.filters, best, job.noise, job.logprobs == LOGPROBS_FILTERED));
}

// Draws the row's token. The whole first block calls this after `scan_row`.
template <class R>
__device__ __forceinline__ DrawResult sample_row(Cluster cluster) {
  const SampleJob& job = shared<SampleJob>();
  const Filters& filters = job.filters;
  Variates variates;
  if (warp_proposes(filters)) variates = variates_for(job.noise, warp());
  // This and the variates are computed early, while the other blocks are still scanning.
  const bool token_only = !(filters.any() | job.logprobs);
  cluster.await_summary();

  const TileStats& tiles = shared<ScanSummary>().tiles;
  const u32 peak = row_peak(tiles);
  if (const int status = row_status(filters, peak)) return {Key(status)};

  const float best = from_ordered(peak);
  Choice choice{};
  if (filters.top_k == 1) {
    const u32 id = row_peak_id(tiles, peak);
    const R& row = ScannedRow<R>::row();
    if (id < row.logits.size && (!job.peaks_are_upper_bounds || to_ordered(row.at(id)) == peak))
      choice = {.key = make_key(peak, id), .kept = {.threshold = make_key(peak, id)}, .best = best};
  }
  if (!filters.uses_short_list()) {
    const Key first = first_proposal<R>(filters, best, job.noise, variates);
    if (token_only) return {first};
    if (filters.any() && (job.logprobs == LOGPROBS_FILTERED ||
                          !is_clearly_kept(filters, {best, filters.scale}, first)))
      return after_rejection<R>(best);
    choice = {.key = first, .kept = {.threshold = filters.threshold_at(0, best)}, .best = best};
  } else if (!choice.key) {
    const int listed = list_top_k<R>(best, filters.top_k, job.peaks_are_upper_bounds);
    if (!listed) return {STATUS_NO_CANDIDATE};  // a penalty overflowed
    choice = draw_from_list(listed, filters, job.noise);
  }
  return with_details<R>(choice);
}
