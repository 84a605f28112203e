// out[b, k] = x[b, index[b, k]], with T any type of the elements' size.
//
// A gather is two dependent loads, so its speed is the number of loads in flight. Each thread
// asks for all its indices, then for all its values, and only then stores.
#include "core/array.cuh"

struct IndexSampleArgs {
  Array x, index, out;  // without `out`, the launch only checks the indices
  i64 rows, columns, samples;
  u64 threads_per_row;  // each of them takes every `threads_per_row`th sample
  int* out_of_range;  // if given, set to 1 by a bad index
};

template <class T, class ReadIndex>
__device__ __forceinline__ void gather(const IndexSampleArgs& a, ReadIndex read_index) {
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 row = thread / a.threads_per_row, lane = thread % a.threads_per_row;
  if (row >= a.rows) return;
  const auto sample = [&](int i) { return lane + i * i64(a.threads_per_row); };

  u64 sources[IN_FLIGHT];  // unsigned, so that a negative index is too large
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) sources[i] = read_index(row, min(sample(i), a.samples - 1));

  T values[IN_FLIGHT] = {};
  bool bad = false;
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) {
    const bool inside = sources[i] < u64(a.columns);
    bad |= !inside;
    if (inside && a.out.data && sample(i) < a.samples) values[i] = a.x.at<T>(row, sources[i]);
  }

#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (a.out.data && sample(i) < a.samples) a.out.at<T>(row, sample(i)) = values[i];
  if (bad && a.out_of_range) atomicOr(a.out_of_range, 1);
}

template <class T>
__global__ void index_sample(const GRID_CONSTANT IndexSampleArgs a) {
  await_earlier_kernels();
  // The index's width is tested once, since testing it at each load would make each load wait for
  // the one before.
  if (a.index.itemsize == 8)
    gather<T>(a, [&](i64 row, i64 k) { return a.index.at<i64>(row, k); });
  else if (a.index.itemsize == 4 && a.index.kind == 'i')
    gather<T>(a, [&](i64 row, i64 k) { return i64(a.index.at<int>(row, k)); });
  else
    gather<T>(a, [&](i64 row, i64 k) { return a.index.integer(row, k); });
}
