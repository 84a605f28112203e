// The test for an end id.
#pragma once
#include "core/array.cuh"

// Whether `token` is among the first `count` entries of the 1-D `end_ids`. Any thread may call it.
__device__ __forceinline__ bool is_end_id(i64 token, const Array& end_ids, int count) {
  bool found = false;
  for (int i = 0; i < count; ++i) found |= end_ids.integer(i) == token;
  return found;
}
