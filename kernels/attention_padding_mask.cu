// Replaces the attention scores of trailing pads, at the speed of a copy.
//
// find_pad_begin scans each source row backwards. mask_scores then cuts the score rows into chunks
// at 16-byte boundaries of memory, so rows of any length move in wide accesses and only their
// ragged ends go element by element. A chunk that is wholly masked is never read.
#include "cells.cuh"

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

// One block a source row.
__global__ void find_pad_begin(const GRID_CONSTANT PadBeginArgs a) {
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
  i64 rows, chunks;  // `chunks` is enough for any row
  u64 fill;          // the mask value's bits, repeated
  int columns;
  bool in_place;
};

// The first `bytes` bytes of `kept`, and the rest of `fill`.
template <class Word>
__device__ __forceinline__ Word splice(Word kept, int bytes, u64 fill) {
  if (bytes >= int(sizeof(Word))) return kept;
  const Word low = bytes > 0 ? (Word(1) << 8 * bytes) - 1 : 0;
  return (kept & low) | (Word(fill) & ~low);
}

__device__ __forceinline__ uint4 splice(uint4 kept, int bytes, u64 fill) {
  return {splice(kept.x, bytes, fill), splice(kept.y, bytes - 4, fill >> 32),
          splice(kept.z, bytes - 8, fill), splice(kept.w, bytes - 12, fill >> 32)};
}

// A chunk's place in both arrays. Of its elements, those in [begin, end) belong to the row, and
// those before `kept` are not masked.
template <class T>
struct Span {
  const T* from;
  T* to;
  int begin, end, kept;
};

template <class T, int WIDTH>
__device__ __forceinline__ Span<T> find_span(const MaskScoresArgs& a, Cell cell) {
  const RowIndex row = locate(a.shape, u32(min(cell.row, a.rows - 1)));
  const int skew = u64(&a.out.at<char>(row)) / sizeof(T) % WIDTH;
  const int first = int(cell.column) * WIDTH - skew;
  return {&a.scores.at<T>(row, first), &a.out.at<T>(row, first), max(-first, 0),
          cell.row < a.rows ? min(a.columns - first, WIDTH) : 0,
          min(max(min(a.pad_begin.at<int>(row), a.columns) - first, 0), WIDTH)};
}

// T is any type of the elements' size. Chunk is uint4 where the rows of both arrays are dense and
// equally far from a 16-byte boundary, and otherwise T.
template <class T, class Chunk>
__global__ void mask_scores(const GRID_CONSTANT MaskScoresArgs a) {
  constexpr int WIDTH = sizeof(Chunk) / sizeof(T);
  Cell cells[IN_FLIGHT];
  deal_cells(a.chunks, cells);

  Span<T> spans[IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) spans[i] = find_span<T, WIDTH>(a, cells[i]);

  Chunk chunks[IN_FLIGHT] = {};
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) {
    const Span<T>& s = spans[i];
    if (s.end - s.begin == WIDTH && s.kept && !a.in_place) chunks[i] = *(const Chunk*)s.from;
  }

#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) {
    const Span<T>& s = spans[i];
    const int begin = a.in_place ? max(s.begin, s.kept) : s.begin;
    if (s.end - begin == WIDTH) {
      *(Chunk*)s.to = splice(chunks[i], s.kept * int(sizeof(T)), a.fill);
    } else if (begin < s.end) {
      T values[WIDTH];
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) values[k] = k >= begin && k < s.kept ? s.from[k] : T(a.fill);
#pragma unroll
      for (int k = 0; k < WIDTH; ++k)
        if (k >= begin && k < s.end) s.to[k] = values[k];
    }
  }
}
