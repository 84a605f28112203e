// Linear probing for hash tables of token ids.
#pragma once
#include "core/array.cuh"

// The search for an id starts at this index.
__device__ __forceinline__ u32 hash_home(u32 id, u32 capacity) {
  return u64(id * 2654435761u) * capacity >> 32;
}

// If another id is at `index`, the search goes on at this one.
__device__ __forceinline__ u32 hash_next(u32 index, u32 capacity) {
  return index + 1 < capacity ? index + 1 : 0;
}
