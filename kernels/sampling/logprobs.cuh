// What is reported about a drawn token: its logprob, its rank and the best alternatives.
#pragma once
#include "sampling/draw.cuh"

// What the sampler is to do with a row. The kernel fills in `shared<SampleJob>()`, and puts the row
// in `shared<R>()`.
struct SampleJob {
  Filters filters;
  Noise noise;
  int logprobs, top_logprobs;
  bool rank;
  // Whether the scan left out penalties that can only lower logits, so that its peaks are only
  // upper bounds. This is allowed only with a small top-k, which does not use the scan's sums.
  bool peaks_are_upper_bounds;
};

// What `describe` finds.
struct LogprobDetails {
  int rank;
  int listed;           // how many top tokens are in the short list
  LogSoftmax filtered;  // set only if filtered logprobs were asked for
};

// The outcome of sampling a row. Every thread of the block holds the same value.
struct DrawResult {
  Key key;  // the token with its edited logit; a value below MIN_FINITE_KEY may be a status

  // Any other value below MIN_FINITE_KEY means that a search found no token.
  __device__ int status() const {
    if (key >= MIN_FINITE_KEY) return STATUS_OK;
    return key == STATUS_NAN_LOGITS || key == STATUS_BAD_PARAMETER ? key : STATUS_NO_CANDIDATE;
  }
  __device__ int token() const { return id_of(key); }  // valid only if the status is OK

  // Call these only if the SampleJob asked for a rank or for top tokens. The LogprobDetails are
  // otherwise uninitialised.
  __device__ int rank() const { return status() ? 0 : shared<LogprobDetails>().rank; }
  __device__ Key top(int i) const {
    return !status() && i < shared<LogprobDetails>().listed ? short_list()[i] : 0;
  }
};

// Calls `write(the token's logprob)` once, and `write_top(index, token, logprob)` for each top
// token. Only the warps that write need to call this, with all their lanes. It does not read the
// row's edits.
template <class R, class F, class G>
__device__ __forceinline__ void write_logprobs(const SampleJob& job, DrawResult drawn, F write,
                                               G write_top) {
  LogSoftmax log_softmax{};
  float logprob = -INF;
  if (!drawn.status()) {
    float x = value_of(drawn.key);
    if (job.logprobs == LOGPROBS_RAW) {
      x = ScannedRow<R>::row().logits.at(drawn.token());
      const TileStats& raw = shared<ScanSummary>().raw_tiles;
      const Weights weights{from_ordered(row_peak(raw)), LOG2_E};
      log_softmax = {
          .best = weights.best, .temperature = 1, .log_total = logf(row_weight(raw, weights))};
    } else {
      log_softmax = shared<LogprobDetails>().filtered;
    }
    logprob = log_softmax.of(x);
  }
  if (threadIdx.x == 0) write(logprob);
  if (threadIdx.x >= job.top_logprobs) return;
  const Key top = drawn.top(threadIdx.x);
  write_top(threadIdx.x, top ? int(id_of(top)) : -1, top ? log_softmax.of(value_of(top)) : -INF);
}

// Turns off the row's edits, for raw logprobs. The shares' peaks are recomputed only in the tiles
// that may hold one of the best n tokens. Elsewhere the tile's peak serves as an upper bound.
template <class R>
__device__ __noinline__ void drop_edits(int n) {
  R& row = shared<R>();
  const TileStats& raw = shared<ScanSummary>().raw_tiles;
  __syncthreads();
  if (threadIdx.x == 0) row.edited = false;
  const uint4 four = reinterpret_cast<const uint4*>(raw.peak)[lane()];
#pragma unroll 1
  for (int tile = warp(); tile < ScannedRow<R>::tiles(); tile += warps()) {
    u32 ordered = raw.peak[tile];
    const u32 higher =
        (four.x > ordered) + (four.y > ordered) + (four.z > ordered) + (four.w > ordered);
    if (warp_sum(higher) < n) {
      float peak = -INF;
#pragma unroll 1
      for (int first = first_id(32 * tile + lane()); first < row.logits.size; first += TILE_STRIDE)
        peak = float_max<false>(
            peak, row.logits.template load<LANE_CHUNKS>(first).template peak<false>());
      ordered = to_ordered(peak);
    }
    share_peaks()[32 * tile + lane()] = ordered;
  }
  __syncthreads();
}

// The weight of the kept tokens, and how many of them are ahead of the drawn one.
struct KeptStats {
  float weight;
  u32 ahead;
};

// Finds the KeptStats of a draw. The whole block calls this.
template <class R>
__device__ __forceinline__ KeptStats kept_stats(const SampleJob& job, Choice choice) {
  const Weights weights{choice.best, job.filters.scale};
  const ScanSummary& summary = shared<ScanSummary>();
  if (job.filters.top_k == 1) return {.weight = 1, .ahead = 0};
  if (!job.filters.any()) choice.kept.weight = row_weight(summary.tiles, weights);
  if (!choice.kept.listed) return {choice.kept.weight, job.rank ? count_ahead<R>(choice.key) : 0};
  const bool all_kept = job.filters.uses_short_list();
  const Key* keys = all_kept ? short_list() : summary.selection.list;
  u64 mass = 0;
  u32 ahead = 0;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < choice.kept.listed; i += blockDim.x)
    ahead += keys[i] > choice.key, mass += all_kept ? weights.mass(keys[i]) : 0;
  return {all_kept ? Weights::to_weight(block_sum(mass)) : choice.kept.weight, block_sum(ahead)};
}

// Does the part of the work on logprobs that needs the whole block, and fills in
// `shared<LogprobDetails>()`. It returns the draw, so that the caller need not keep it in registers
// across the call.
template <class R>
__device__ __noinline__ DrawResult describe(Choice choice) {
  const DrawResult drawn{choice.key};
  const R& row = ScannedRow<R>::row();
  const SampleJob& job = shared<SampleJob>();
  const ScanSummary& summary = shared<ScanSummary>();
  LogprobDetails& details = shared<LogprobDetails>();
  const bool raw = job.logprobs == LOGPROBS_RAW;
  // If the peaks are only upper bounds, this may be above the best token's value.
  const float peak = from_ordered(row_peak(raw ? summary.raw_tiles : summary.tiles));
  if (raw) {
    choice = {.key = make_key(to_ordered(row.logits.at(drawn.token())), drawn.token()),
              .kept = {.threshold = MIN_FINITE_KEY}};
    if (row.edited) drop_edits<R>(job.top_logprobs);
    if (const u32 ahead = job.rank ? count_ahead<R>(choice.key) : 0; threadIdx.x == 0)
      details.rank = 1 + ahead;
  } else if (const auto [weight, ahead] = kept_stats<R>(job, choice); threadIdx.x == 0) {
    details.rank = 1 + ahead;
    details.filtered = {
        .best = choice.best, .temperature = job.filters.temperature, .log_total = logf(weight)};
  }
  if (job.top_logprobs) {
    __syncthreads();  // waits until the draw has finished with the lists
    const bool listed =
        threadIdx.x < list_top_k<R>(peak, job.top_logprobs, job.peaks_are_upper_bounds && !raw);
    const int kept =
        __syncthreads_count(listed && short_list()[threadIdx.x] >= choice.kept.threshold);
    if (threadIdx.x == 0) details.listed = kept;
  }
  __syncthreads();
  return drawn;
}
