// Copies a slot map, with -1 for each row that has no slot or repeats an earlier row's. One block.
// The blocks of a step find that out for themselves, in time that is quadratic in the rows.
#include "core/array.cuh"

struct ResolveSlotsArgs {
  Array slots;
  int* out;
  int* claims;  // by slot: how far from the map's end its first row is
  int rows, batch_size;
};

__global__ void resolve_slots(const GRID_CONSTANT ResolveSlotsArgs args) {
  await_earlier_kernels();
  for (int row = threadIdx.x; row < args.rows; row += blockDim.x) {
    const u64 slot = args.slots.integer(row);
    args.out[row] = slot < args.batch_size ? int(slot) : -1;
    if (slot < args.batch_size) args.claims[slot] = 0;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < args.rows; row += blockDim.x)
    if (const int slot = args.out[row]; slot >= 0) atomicMax(args.claims + slot, args.rows - row);
  __syncthreads();
  for (int row = threadIdx.x; row < args.rows; row += blockDim.x)
    if (const int slot = args.out[row]; slot >= 0 && args.claims[slot] != args.rows - row)
      args.out[row] = -1;
}
