// The stop rule of a decode step, one thread a row. A row that has stopped gets a filler in place
// of its token; a running row passes its token on, and stops if that is an end id.
#include "core/array.cuh"

// Whether `token` is among the first `count` entries of the 1-D `end_ids`.
__device__ __forceinline__ bool is_end_id(i64 token, const Array& end_ids, int count) {
  bool found = false;
  for (int i = 0; i < count; ++i) found |= end_ids.integer(i) == token;
  return found;
}

struct StopValueArgs {
  Array topk_ids, stop_flags, seq_lens, end_ids, next_tokens;
  i64 rows;
  int end_count;
  bool beam_search;
};

__global__ void set_stop_value_multi_ends(const GRID_CONSTANT StopValueArgs a) {
  await_earlier_kernels();
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= a.rows) return;

  if (!a.stop_flags.integer(row)) {
    const i64 token = a.topk_ids.integer(row);
    a.next_tokens.set_integer(row, 0, token);
    if (!a.beam_search && is_end_id(token, a.end_ids, a.end_count))
      a.stop_flags.set_integer(row, 0, 1);
  } else if (a.seq_lens.integer(row) == 0) {
    a.topk_ids.set_integer(row, 0, -1);
  } else {
    const i64 end_id = a.end_ids.integer(0);
    a.topk_ids.set_integer(row, 0, end_id);
    a.next_tokens.set_integer(row, 0, end_id);
  }
}
