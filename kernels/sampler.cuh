// One row from logits to token and logprobs: what `sample` and the decode step have in common.
#pragma once
#include "draw.cuh"

enum Logprobs { NO_LOGPROBS, RAW, FILTERED };

// What is asked of a row. The kernel fills in `shared<Job>()` and `shared<R>()`.
struct Job {
  Filters filters;
  Noise noise;
  int logprobs, top_logprobs;
  bool rank;
  // The scan left out penalties that only lower logits, so its peaks are upper bounds. That needs a
  // short list, which has no use for sums.
  bool high_peaks;
};

__device__ __forceinline__ Wanted wanted_for(const Filters& filters, int logprobs,
                                             bool high_peaks) {
  const bool greedy = filters.top_k == 1, shares = !greedy || logprobs || high_peaks;
  return {filters.short_list() ? 0 : filters.scale, logprobs == RAW, greedy, shares};
}

struct LogSoftmax {
  float best, temperature, log_total;

  __device__ float of(float x) const {
    return ieee_add(x == best ? 0 : ieee_div(ieee_add(x, -best), temperature), -log_total);
  }
};

// Every thread of the block holds the same. The defaults are those of a row without a token.
struct Drawn {
  int status;
  int token = -1;
  float value = 0;  // its edited logit
  int rank = 0;
  int listed = 0;            // top tokens, in the block's ShortList
  LogSoftmax filtered = {};  // if it was asked for

  __device__ int top_token(int i) const {
    return i < listed ? int(id_of(shared<ShortList>().keys[i])) : -1;
  }
};

struct Reported {
  float logprob, top_logprob;  // the token's, and that of this thread's place in the top tokens
};

// Only the warps that write these need call it, each as one. It does not read the row's edits.
template <class R>
__device__ __forceinline__ Reported logprobs_of(const Drawn& drawn, int mode) {
  if (drawn.status) return {-INF, -INF};
  float x = drawn.value;
  LogSoftmax log_softmax = drawn.filtered;
  if (mode == RAW) {
    x = Tokens<R>::row().logits.at(drawn.token);
    const Tiles& raw = shared<Summary>().raw_tiles;
    const Weights weights{value_at(row_peak(raw)), LOG2_E};
    log_softmax = {weights.best, 1, logf(row_weight(raw, weights))};
  }
  const Key* top = shared<ShortList>().keys;
  return {log_softmax.of(x),
          threadIdx.x < drawn.listed ? log_softmax.of(value_of(top[threadIdx.x])) : -INF};
}

// Makes the row and its peaks those of the unedited logits.
template <class R>
__device__ __noinline__ void drop_edits() {
  R& row = shared<R>();
  __syncthreads();
  if (threadIdx.x == 0) row.edited = false;
  refresh_peaks<R>(0);
}

// The part of logprobs that takes the whole block.
template <class R>
__device__ __forceinline__ void describe(Drawn& drawn, const Job& job, Choice choice,
                                         Weights weights) {
  const R& row = Tokens<R>::row();
  const Summary& summary = shared<Summary>();
  // With high peaks, this is above the best token's value.
  const float peak = value_at(row_peak(job.logprobs == RAW ? summary.raw_tiles : summary.tiles));
  if (job.logprobs == RAW) {
    weights.best = peak;
    choice = {make_key(level_of(row.logits.at(drawn.token)), drawn.token), WORST};
    if (row.edited) drop_edits<R>();
  } else {
    const float total = job.filters.any()
        ? Weights::to_weight(measure(Tokens<R>(), choice.edge, weights).mass)
        : row_weight(summary.tiles, weights);
    drawn.filtered = {weights.best, job.filters.temperature, logf(total)};
  }
  if (job.rank) drawn.rank = 1 + measure(Tokens<R>(), choice.key + 1, weights).count;
  if (job.top_logprobs) {
    __syncthreads();  // the draw has finished with the lists
    const bool listed = threadIdx.x < list_best<R>(peak, job.top_logprobs, job.high_peaks);
    drawn.listed =
        __syncthreads_count(listed && shared<ShortList>().keys[threadIdx.x] >= choice.edge);
  }
}

// The whole first block calls this after `scan_row`.
template <class R>
__device__ __forceinline__ Drawn sample_row(const Job& job, Team team) {
  const Filters& filters = job.filters;
  Variates variates;
  if (!filters.short_list() && warp() < AT_ONCE) variates = variates_for(job.noise, warp());
  team.await_summary();

  const Tiles& tiles = shared<Summary>().tiles;
  const u32 peak = row_peak(tiles);
  Drawn drawn{row_status(filters, peak)};
  if (drawn.status) return drawn;

  Weights weights{value_at(peak), filters.scale};
  Choice choice{};
  if (filters.top_k == 1) {
    const u32 id = row_peak_id(tiles, peak);
    if (!job.high_peaks || level_of(Tokens<R>::row().at(id)) == peak)
      choice.key = choice.edge = make_key(peak, id);
  }
  if (!filters.short_list()) {
    choice = draw_by_rejection<R>(filters, weights, job.noise, variates, job.logprobs == FILTERED);
  } else if (!choice.key) {
    const int listed = list_best<R>(weights.best, filters.top_k, job.high_peaks);
    if (!listed) return {STATUS_NO_CANDIDATE};  // a penalty overflowed
    weights.best = value_of(shared<ShortList>().keys[0]);
    choice = draw_from_list(listed, filters, weights, job.noise);
  }
  drawn.token = id_of(choice.key), drawn.value = value_of(choice.key);
  if (job.logprobs == FILTERED || job.rank || job.top_logprobs)
    describe<R>(drawn, job, choice, weights);
  return drawn;
}
