// out[b, k] = x[b, index[b, k]], with T any type of the elements' size.
//
// A gather is two dependent loads, so its speed is the number of loads in flight. Each thread
// asks for all its indices, then for all its values, and only then stores.
#include "cells.cuh"

struct IndexSampleArgs {
  Array x, index, out;  // without `out`, the launch only checks the indices
  i64 rows, columns, samples;
  int* out_of_range;  // if given, set to 1 by a bad index
};

template <class T, class ReadIndex>
__device__ __forceinline__ void gather(const IndexSampleArgs& a, ReadIndex read_index) {
  Cell cells[IN_FLIGHT];
  deal_cells(a.samples, cells);

  u64 sources[IN_FLIGHT];  // unsigned, so that a negative index is too large
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    sources[i] = read_index(min(cells[i].row, a.rows - 1), cells[i].column);

  T values[IN_FLIGHT] = {};
  bool bad = false;
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) {
    const bool inside = sources[i] < u64(a.columns);
    bad |= !inside;
    if (inside && cells[i].row < a.rows && a.out.data)
      values[i] = a.x.at<T>(cells[i].row, sources[i]);
  }

#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (cells[i].row < a.rows && a.out.data) a.out.at<T>(cells[i].row, cells[i].column) = values[i];
  if (bad && a.out_of_range) atomicOr(a.out_of_range, 1);
}

template <class T>
__global__ void index_sample(const GRID_CONSTANT IndexSampleArgs a) {
  // Choosing the width at each load would make each wait for the one before.
  if (a.index.itemsize == 8)
    gather<T>(a, [&](i64 row, i64 k) { return a.index.at<i64>(row, k); });
  else if (a.index.itemsize == 4 && a.index.kind == 'i')
    gather<T>(a, [&](i64 row, i64 k) { return i64(a.index.at<int>(row, k)); });
  else
    gather<T>(a, [&](i64 row, i64 k) { return a.index.integer(row, k); });
}
