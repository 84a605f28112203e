// The arguments that `sample` and `probabilities` share: logits, a mask and filters for each row.
#pragma once
#include "core/reduce.cuh"
#include "row/row.cuh"
#include "sampling/filters.cuh"

// FloatParam and IntParam are per-row parameters. Each has an array with a value for every row or,
// if there is no array, one `scalar` for all rows.
struct FloatParam {
  Array rows;
  double scalar;
};

struct IntParam {
  Array rows;
  u64 scalar;
};

__device__ __forceinline__ double row_value(const FloatParam& p, RowIndex row) {
  return p.rows.data ? p.rows.real(row) : p.scalar;
}

__device__ __forceinline__ u64 row_value(const IntParam& p, RowIndex row) {
  return p.rows.data ? p.rows.integer(row) : p.scalar;
}

struct Batch {
  RowShape shape;
  Array logits;
  int vocab_size, blocks;  // `blocks` is the number of blocks per row
  Array bitmask;
  int mask_words;  // negative if there is no mask
  bool same_filters;    // whether `filters` holds for all rows; if not, the fields after it are read
  Filters filters;
  FloatParam temperature, top_p, min_p;
  IntParam top_k;
};

template <class T>
__device__ __forceinline__ Logits<T> row_logits(const Batch& batch, RowIndex row) {
  return {&batch.logits.at<char>(row), batch.logits.step, batch.vocab_size};
}

template <class T>
__device__ __forceinline__ Row<T, Bitmask> masked_row(const Batch& batch, RowIndex row) {
  const Bitmask mask = row_mask(batch.bitmask, batch.mask_words, row);
  return {.logits = row_logits<T>(batch, row), .edits = mask, .edited = mask.count >= 0};
}

// Loads and normalises one row's filters. The whole warp calls this, so that its lanes can load the
// parameters in parallel.
__device__ __noinline__ Filters load_filters(const Batch& batch, RowIndex row) {
  const FloatParam& mine = lane() == 0 ? batch.temperature : lane() == 1 ? batch.top_p : batch.min_p;
  const double real = row_value(mine, row);
  const auto from_lane = [&](int lane) { return __shfl_sync(~0u, real, lane); };
  const i64 top_k = row_value(batch.top_k, row);
  return Filters::normalised(from_lane(0), top_k, from_lane(1), from_lane(2), batch.vocab_size);
}

__device__ __forceinline__ Filters row_filters(const Batch& batch, RowIndex row) {
  return batch.same_filters ? batch.filters : load_filters(batch, row);
}
