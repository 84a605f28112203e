// How the warps of one or several blocks share out a row's tiles.
#pragma once
#include "core/block.cuh"
#include "row/logits.cuh"

// A row's blocks, which are a cluster if there are several. A kernel starts by making one.
struct Team {
  int blocks;

  __device__ explicit Team(int blocks) : blocks(blocks) {
    if (blocks == 1) return;
    if (threadIdx.x == 0) inbox_open(blocks);
    cluster_arrive();
  }

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  // The first block, which has more to do, comes last.
  __device__ int first_tile() const { return warp() * blocks + (blocks - 1 - rank()); }
  __device__ int own_tiles(int tiles) const { return (tiles + rank()) >> (__ffs(blocks) - 1); }

  // Every thread calls this, after some set-up that hides the wait. It empties the L1 cache.
  __device__ void meet() const {
    if (blocks > 1) cluster_wait();
  }

  // After `meet`, for every thread: global writes that a block has fenced reach the others.
  __device__ void meet_again() const {
    if (blocks > 1) cluster_arrive(), cluster_wait();
  }

  // Starts a warp's first loads, for a kernel that must wait for something else before it scans.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    logits.prefetch_slab(first_tile() * SLAB);
  }

  // The first block calls this between a scan and its first look at what the scan left.
  __device__ void await_summary() const {
    if (blocks > 1) inbox_wait();
  }

  // Gives every block the first one's `value`. Every thread of the team calls this, once at most.
  template <class S>
  __device__ S broadcast(S value) const {
    if (blocks == 1) return value;
    struct Copy { u32 words[sizeof(S) / 4]; };
    Copy& copy = shared<Copy>();
    if (rank() == 0 && threadIdx.x < blocks) {
      Copy own;
      memcpy(&own, &value, sizeof own);
#pragma unroll
      for (int i = 0; i < sizeof(S) / 4; ++i) cluster_store(threadIdx.x, copy.words + i, own.words[i]);
    }
    cluster_sync();
    memcpy(&value, &copy, sizeof copy);
    return value;
  }

  // What a block calls in place of a scan, before it exits. The blocks need not agree on whether
  // to scan, as they may not if another stream is changing what they go by.
  __device__ void leave() const {
    if (blocks == 1 || threadIdx.x) return;
    inbox_announce(0);
    if (rank() == 0) inbox_wait();
  }
};

__device__ __forceinline__ void store_here(void* to, u32 bits) { *static_cast<u32*>(to) = bits; }

// Takes a row of `size` ids through a Scanner, a tile a warp. A warp calls each of its two
// methods as one:
//
//   read(tile)                  returns what it finds in a tile
//   leave(found, tile, store)   calls `store(address, bits)` for each word of shared memory that
//                               the first block is to get: as many for one tile as for another
//
// Every thread of the team calls this, after `meet`. It returns true in the first block, which
// needs a barrier and `await_summary` before it reads those words.
template <class Scanner>
__device__ __forceinline__ bool scan_tiles(Scanner&& scanner, int size, Team team) {
  const int tiles = count_tiles(size);
  // The shuffle tells the compiler that the warp stays together.
#pragma unroll 1
  for (int tile = __shfl_sync(~0u, team.first_tile(), 0); tile < tiles;
       tile += team.blocks * warps()) {
    const auto found = scanner.read(tile);
    if (team.blocks == 1) scanner.leave(found, tile, store_here);
    else scanner.leave(found, tile, inbox_send);
  }
  if (team.blocks > 1 && warp() == warps() - 1) {
    u32 words = 0;
    scanner.leave({}, 0, [&](void*, u32) { ++words; });
    words = warp_sum(words) * team.own_tiles(tiles);
    if (lane() == 0) inbox_announce(4 * words);
  }
  return team.rank() == 0;
}
