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
};

__device__ __forceinline__ Wanted wanted_for(const Filters& filters, int logprobs) {
  const bool greedy = filters.top_k == 1;
  return {filters.short_list() ? 0 : filters.scale, logprobs == RAW, greedy, !greedy || logprobs};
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
  float logprob = -INF;
  int rank = 0;
  int listed = 0;  // top tokens, in the block's ShortList
  LogSoftmax log_softmax = {};

  __device__ int top_token(int i) const { return i < listed ? int(id_of(shared<ShortList>().keys[i])) : -1; }
  __device__ float top_logprob(int i) const {
    return i < listed ? log_softmax.of(value_of(shared<ShortList>().keys[i])) : -INF;
  }
};

__device__ __forceinline__ LogSoftmax raw_log_softmax() {
  const Tiles& raw = shared<Summary>().raw_tiles;
  const Weights weights{value_at(row_peak(raw)), LOG2_E};
  return {weights.best, 1, logf(row_weight(raw, weights))};
}

// Makes the row and its peaks those of the unedited logits.
template <class R>
__device__ __noinline__ void drop_edits() {
  R& row = shared<R>();
  __syncthreads();
  if (threadIdx.x == 0) row.edited = false;
  refresh_peaks<R>(0);
}

template <class R>
__device__ __forceinline__ void add_logprobs(Drawn& drawn, const Job& job, Choice choice, Weights weights) {
  const R& row = Tokens<R>::row();
  if (job.logprobs == RAW) {
    drawn.log_softmax = raw_log_softmax();
    choice = {make_key(level_of(row.logits.at(drawn.token)), drawn.token), WORST};
    if (row.edited && (job.rank || job.top_logprobs)) drop_edits<R>();
  } else {
    const float total = job.filters.any()
        ? Weights::to_weight(measure(Tokens<R>(), choice.edge, weights).mass)
        : row_weight(shared<Summary>().tiles, weights);
    drawn.log_softmax = {weights.best, job.filters.temperature, logf(total)};
  }
  drawn.logprob = drawn.log_softmax.of(value_of(choice.key));
  if (job.rank) drawn.rank = 1 + measure(Tokens<R>(), choice.key + 1, weights).count;
  if (job.top_logprobs) {
    __syncthreads();  // the draw has finished with the lists
    const bool listed = threadIdx.x < list_best<R>(drawn.log_softmax.best, job.top_logprobs);
    drawn.listed = __syncthreads_count(listed && shared<ShortList>().keys[threadIdx.x] >= choice.edge);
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

  const Weights weights{value_at(peak), filters.scale};
  Choice choice;
  if (filters.top_k == 1) choice.key = choice.edge = make_key(peak, row_peak_id(tiles, peak));
  else if (filters.short_list()) choice = draw_from_list<R>(filters, weights, job.noise);
  else choice = draw_by_rejection<R>(filters, weights, job.noise, variates, job.logprobs == FILTERED);
  drawn.token = id_of(choice.key);
  if (job.logprobs) add_logprobs<R>(drawn, job, choice, weights);
  return drawn;
}
