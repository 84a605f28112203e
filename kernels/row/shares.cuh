// How a row's ids are grouped.
//
//   chunk   8 consecutive ids: one 16-byte load of 16-bit logits
//   slab    1,024 consecutive ids: what a warp loads at once, four chunks a lane
//   tile    slabs t, t + 128, t + 256...; below 131,072 ids, simply slab t
//   share   what one lane loads of a tile:
//
//             ids    0..7  8..15 ... 248..255 | 256..263 ... | 512..519 ... | 768..775 ...
//             lane    0      1          31    |    0         |    0         |    0
//
// The grouping depends on the id alone, so results do not depend on the launch or the dtype.
#pragma once
#include "core/order.cuh"

constexpr int CHUNK_STRIDE = 32 * CHUNK;          // ids between a lane's chunks within a slab
constexpr int LANE_CHUNKS = SLAB / CHUNK_STRIDE;  // a lane's chunks in a slab
constexpr int TILE_STRIDE = TILES * SLAB;         // ids between a tile's slabs
constexpr int MAX_SHARES = TILES * 32;            // the most shares in a row

__device__ __forceinline__ int count_tiles(int size) {
  return min(u32(size + SLAB - 1) / SLAB, u32(TILES));
}
__device__ __forceinline__ int first_id(u32 share) {
  return share / 32 * SLAB + share % 32 * CHUNK;
}
__device__ __forceinline__ int share_of(u32 id) {
  return id % TILE_STRIDE / SLAB * 32 + id / CHUNK % 32;
}

// Returns an upper bound on the number of ids in any share of the row.
__device__ __forceinline__ int share_size(int size) { return 32 * ((size - 1) / TILE_STRIDE + 1); }

// These give the offset of a share's nth token from its first, and its id, within one slab.
__device__ __forceinline__ int nth_offset(u32 n) { return n / CHUNK * CHUNK_STRIDE + n % CHUNK; }
__device__ __forceinline__ int nth_id(u32 share, u32 n) { return first_id(share) + nth_offset(n); }

// Returns an upper bound on the ids in a share. The row may end before that id.
__device__ __forceinline__ int last_id(u32 share, int size) {
  return nth_id(share, 31) + (size - 1) / TILE_STRIDE * TILE_STRIDE;
}
