// Copies a slot map, writing -1 for each row that has no slot or that repeats an earlier row's
// slot. It runs as one block. For a short map, a step's blocks make this check themselves, in time
// that is quadratic in the number of rows.
#include "core/array.cuh"

struct ResolveSlotsArgs {
  Array slots;
  int* out;
  int* claims;  // per slot: the distance from the slot's first row to the end of the map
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
