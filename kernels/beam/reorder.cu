// array[i] = array[parents[i]], in place.
//
// Parents stay within a request, and a column never affects another. So a block takes a few columns
// of all the beams of one request, reads them into registers, and writes them after a barrier. That
// is right for any parent map, cycles too, and needs no scratch.
#include "core/array.cuh"

struct ReorderBeamsArgs {
  Array array;  // transposed: a row is a position within a beam, and `step` is one beam
  Array parents;
  RowShape shape;
  u32 columns;  // the number of Units in a beam
  u32 tiles;    // blocks per request
  u32 lanes;    // columns per block; it divides blockDim.x
  u32 beam_width;
};

// Unit is the widest type to which the array's layout is aligned.
template <class Unit>
__global__ void __launch_bounds__(1024) reorder_beams(const GRID_CONSTANT ReorderBeamsArgs a) {
  await_earlier_kernels();
  const i64 first_row = i64(blockIdx.x / a.tiles) * a.beam_width;
  const u64 column = u64(blockIdx.x % a.tiles) * a.lanes + threadIdx.x % a.lanes;
  const RowIndex position = row_index_of(a.shape, u32(column));
  const u32 first_beam = threadIdx.x / a.lanes, beam_step = blockDim.x / a.lanes;

  u64 parents[IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    parents[i] = a.parents.integer(first_row + min(first_beam + i * beam_step, a.beam_width - 1));

  bool moves[IN_FLIGHT];
  Unit values[IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) {
    const u32 beam = first_beam + i * beam_step;
    const u64 parent_beam = parents[i] - first_row;
    moves[i] = column < a.columns && beam < a.beam_width && parent_beam < a.beam_width &&
               parent_beam != beam;
    if (moves[i]) values[i] = a.array.at<Unit>(position, parents[i]);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (moves[i]) a.array.at<Unit>(position, first_row + first_beam + i * beam_step) = values[i];
}
