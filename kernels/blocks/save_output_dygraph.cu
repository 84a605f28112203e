// Scatters each slot's newest token into the pool rows that the slot feeds: one thread for each
// (slot, result id) pair. A pair that points outside the pool writes nothing.
#include "core/array.cuh"

struct SaveOutputArgs {
  Array pool, tokens, result_ids, step_idx;
  i64 slots, ids_per_slot;
  i64 pool_rows, pool_length;
  bool to_float;  // the pool is float32 or float64, and the tokens are of another type
};

__global__ void save_output_dygraph(const GRID_CONSTANT SaveOutputArgs a) {
  await_earlier_kernels();
  const i64 pair = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 slot = pair / a.ids_per_slot;
  if (slot >= a.slots) return;

  const i64 row = a.result_ids.integer(slot, pair % a.ids_per_slot);
  const i64 step = a.step_idx.integer(slot);
  if (row < 0 || row >= a.pool_rows || step < 1 || step > a.pool_length) return;

  // Floats of the same type are copied as integers, which keeps every bit.
  if (!a.to_float) a.pool.set_integer(row, step - 1, a.tokens.integer(slot));
  else if (a.pool.itemsize == 8) a.pool.at<double>(row, step - 1) = a.tokens.real(slot);
  else a.pool.at<float>(row, step - 1) = to_float(a.tokens.real(slot));
}
