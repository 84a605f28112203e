// Deals the cells of a grid of rows to threads, in row-major order, whatever the rows' width.
#pragma once
#include "array.cuh"

struct Cell {
  i64 row, column;
};

// A block takes N * blockDim.x consecutive cells, and neighbouring threads take neighbouring ones.
// The last block's cells may lie past the last row. `width` is not 0.
template <int N>
__device__ __forceinline__ void deal_cells(i64 width, Cell (&cells)[N]) {
  const u64 first = u64(blockIdx.x) * blockDim.x * N + threadIdx.x;
  const u32 down = width > blockDim.x ? 0 : blockDim.x / u32(width);
  const u32 across = blockDim.x - down * u32(width);
  Cell cell{i64(first / u64(width)), i64(first % u64(width))};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    cells[i] = cell;
    cell.row += down, cell.column += across;
    if (cell.column >= width) cell.row += 1, cell.column -= width;
  }
}
