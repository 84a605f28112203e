// The arguments that `sample` and `probabilities` share: logits, a mask and filters for each row.
#pragma once
#include "filters.cuh"

// A parameter: one value a row, or `scalar` if there is no array.
struct Real {
  Array rows;
  double scalar;
};

struct Integer {
  Array rows;
  u64 scalar;
};

__device__ __forceinline__ double value(const Real& p, RowIndex row) {
  return p.rows.data ? p.rows.real(row) : p.scalar;
}

__device__ __forceinline__ u64 value(const Integer& p, RowIndex row) {
  return p.rows.data ? p.rows.integer(row) : p.scalar;
}

struct Batch {
  RowShape shape;
  Array logits;
  int vocab_size, blocks;  // blocks a row
  Array bitmask;
  int mask_words;  // negative if there is no mask
  bool uniform;    // whether `filters` holds every row's, or the fields after it do
  Filters filters;
  Real temperature, top_p, min_p;
  Integer top_k;
};

template <class T>
__device__ __forceinline__ Logits<T> row_logits(const Batch& batch, RowIndex row) {
  return {&batch.logits.at<char>(row), batch.logits.step, batch.vocab_size};
}

template <class T>
__device__ __forceinline__ Row<T, Bitmask> masked_row(const Batch& batch, RowIndex row) {
  const Bitmask mask = row_mask(batch.bitmask, batch.mask_words, row);
  return {row_logits<T>(batch, row), mask, mask.active()};
}

// A warp calls as one, so that its lanes can load the parameters side by side.
template <class T>
__device__ __forceinline__ Filters row_filters(const Batch& batch, RowIndex row, Team team) {
  if (batch.uniform) return batch.filters;
  team.prefetch_row(row_logits<T>(batch, row));
  const double real = value((&batch.temperature)[min(lane(), 2)], row);
  return Filters::settled(__shfl_sync(~0u, real, 0), value(batch.top_k, row), __shfl_sync(~0u, real, 1),
                          __shfl_sync(~0u, real, 2), batch.vocab_size);
}
