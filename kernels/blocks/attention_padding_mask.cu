// Replaces the attention scores of trailing pads, at the speed of a copy.
//
// `find_pad_begin` scans each source row backwards. `mask_scores` then cuts the score rows into
// chunks at 16-byte boundaries of memory, so that rows of any length move in wide accesses, and
// only their unaligned ends go element by element. A chunk that is entirely masked is never read.
#include "core/array.cuh"

struct PadBeginArgs {
  Array ids, offsets;  // with `offsets`, `ids` is flat
  i64 length;          // of a row, or of all the flat ids
  i64 pad_id;
  int* pad_begin;
};

__device__ __forceinline__ bool is_pad(const PadBeginArgs& a, i64 row, i64 column) {
  if (a.ids.kind == 'f' || a.ids.kind == 'B') return a.ids.real(row, column) == double(a.pad_id);
  return a.ids.integer(row, column) == a.pad_id;
}

// Finds where each source row's trailing pads begin, with one block for each row.
__global__ void find_pad_begin(const GRID_CONSTANT PadBeginArgs a) {
  await_earlier_kernels();
  const i64 row = blockIdx.x;
  const bool ragged = a.offsets.data;
  i64 begin = 0, end = a.length;
  if (ragged) {
    begin = min(max(a.offsets.integer(row), begin), end);
    end = min(max(a.offsets.integer(row + 1), begin), min(end, begin + 0x7fffffff));
  }

  i64 last = end - 1 - threadIdx.x;
  while (last >= begin && (ragged ? is_pad(a, last, 0) : is_pad(a, row, last))) last -= blockDim.x;

  struct Maxima { u32 of_warp[32]; };
  u32(&of_warp)[32] = shared<Maxima>().of_warp;
  const u32 lane = threadIdx.x % 32;
  const u32 in_warp = warp_max(last >= begin ? u32(last - begin + 1) : 0);
  if (lane == 0) of_warp[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const u32 in_block = warp_max(lane < blockDim.x / 32 ? of_warp[lane] : 0);
  if (threadIdx.x == 0) a.pad_begin[row] = in_block;
}

struct MaskScoresArgs {
  Array scores, out, pad_begin;  // `pad_begin` is broadcast to one entry a score row
  RowShape shape;
  u64 rows;
  u64 fill;   // the mask value's bits, repeated
  u32 threads_per_row;  // each of them takes every `threads_per_row`th chunk
  int columns;
  bool in_place;
};

// Returns the first `bytes` bytes of `kept`, followed by the remaining bytes of `fill`.
template <class Word>
__device__ __forceinline__ Word splice(Word kept, int bytes, u64 fill) {
  if (bytes >= int(sizeof(Word))) return kept;
  const Word low = bytes > 0 ? (Word(1) << 8 * bytes) - 1 : 0;
  return (kept & low) | (Word(fill) & ~low);
}

__device__ __forceinline__ uint4 splice(uint4 kept, int bytes, u64 fill) {
  // Most chunks are either entirely kept or entirely masked.
  if (bytes == 16) return kept;
  if (bytes == 0) return {u32(fill), u32(fill >> 32), u32(fill), u32(fill >> 32)};
  return {splice(kept.x, bytes, fill), splice(kept.y, bytes - 4, fill >> 32),
          splice(kept.z, bytes - 8, fill), splice(kept.w, bytes - 12, fill >> 32)};
}

// One row of the input and of the output. The columns before `kept` are not masked, and those
// before `first_store` need no store.
template <class T>
struct ScoreRow {
  const T* from;
  T* to;
  int first_store, kept, columns;
};

// Stores, element by element, the part of a chunk that needs a store. The row must be contiguous.
template <int WIDTH, class T>
__device__ __forceinline__ void mask_part(const ScoreRow<T>& row, int first, T fill) {
  T values[WIDTH];
#pragma unroll
  for (int k = 0; k < WIDTH; ++k)
    values[k] = first + k >= row.first_store && first + k < row.kept ? row.from[first + k] : fill;
#pragma unroll
  for (int k = 0; k < WIDTH; ++k)
    if (first + k >= row.first_store && first + k < row.columns) row.to[first + k] = values[k];
}

// T is any type of the elements' size. Chunk is uint4 if the rows of both arrays are contiguous and
// equally far from a 16-byte boundary, and is otherwise T.
template <class T, class Chunk>
__global__ void mask_scores(const GRID_CONSTANT MaskScoresArgs a) {
  await_earlier_kernels();
  constexpr int WIDTH = sizeof(Chunk) / sizeof(T);
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 number = thread / a.threads_per_row;
  if (number >= a.rows) return;
  const RowIndex index = row_index_of(a.shape, u32(number));
  const int kept = min(a.pad_begin.at<int>(index), a.columns);
  const ScoreRow<T> row{.from = &a.scores.at<T>(index),
                        .to = &a.out.at<T>(index),
                        .first_store = a.in_place ? kept : 0,
                        .kept = kept,
                        .columns = a.columns};

  const int lane = thread - number * a.threads_per_row;
  const int misalignment = u64(row.to) / sizeof(T) % WIDTH;
  const auto first = [&](int i) {
    return (lane + i * int(a.threads_per_row)) * WIDTH - misalignment;
  };
  const auto whole = [&](int i) {
    return first(i) >= row.first_store && first(i) + WIDTH <= a.columns;
  };

  Chunk chunks[IN_FLIGHT] = {};
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (whole(i) && first(i) < kept) chunks[i] = (const Chunk&)a.scores.at<T>(index, first(i));

#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) {
    const int kept_bytes = min(max(kept - first(i), 0), WIDTH) * sizeof(T);
    if (whole(i))
      (Chunk&)a.out.at<T>(index, first(i)) = splice(chunks[i], kept_bytes, a.fill);
    else if (WIDTH > 1 && first(i) + WIDTH > row.first_store && first(i) < a.columns)
      mask_part<WIDTH>(row, first(i), T(a.fill));
  }
}
