// How the warps of one or several blocks share out a row's tiles.
#pragma once
#include "core/reduce.cuh"
#include "row/logits.cuh"

// A row's blocks, which are a cluster if there are several. A kernel starts by making one.
struct Cluster {
  int blocks;

  __device__ explicit Cluster(int blocks) : blocks(blocks) {
    if (blocks == 1) return;
    if (threadIdx.x == 0) mbarrier_init(blocks);
    cluster_arrive();
  }

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  // The first block, which has more to do, comes last.
  __device__ int first_tile() const { return warp() * blocks + (blocks - 1 - rank()); }
  __device__ int own_tiles(int tiles) const { return (tiles + rank()) >> (__ffs(blocks) - 1); }

  // Every thread calls this, after some set-up that hides the wait. It empties the L1 cache.
  __device__ void wait_for_start() const {
    if (blocks > 1) cluster_wait();
  }

  // After `wait_for_start`, for every thread: global writes that a block has fenced reach the others.
  __device__ void sync() const {
    if (blocks > 1) cluster_arrive(), cluster_wait();
  }

  // Starts a warp's first loads, for a kernel that must wait for something else before it scans.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    logits.prefetch_slab(first_tile() * SLAB);
  }

  // The first block calls this between a scan and its first look at what the scan left.
  __device__ void await_summary() const {
    if (blocks > 1) mbarrier_wait();
  }

  // Gives every block the first one's `value`. Every thread of the cluster calls this, once at most.
  template <class S>
  __device__ S broadcast(S value) const {
    if (blocks == 1) return value;
    struct BroadcastWords { u32 words[sizeof(S) / 4]; };
    BroadcastWords& copy = shared<BroadcastWords>();
    if (rank() == 0 && threadIdx.x < blocks) {
      BroadcastWords own;
      memcpy(&own, &value, sizeof own);
#pragma unroll
      for (int i = 0; i < sizeof(S) / 4; ++i)
        cluster_store(threadIdx.x, copy.words + i, own.words[i]);
    }
    cluster_sync();
    memcpy(&value, &copy, sizeof copy);
    return value;
  }

  // What a block calls in place of a scan, before it exits. The blocks need not agree on whether
  // to scan, as they may not if another stream is changing what they go by.
  __device__ void skip_scan() const {
    if (blocks == 1 || threadIdx.x) return;
    mbarrier_expect_bytes(0);
    if (rank() == 0) mbarrier_wait();
  }
};

__device__ __forceinline__ void store_local(void* to, u32 bits) { *static_cast<u32*>(to) = bits; }

// Takes a row of `size` ids through a Scanner, a tile a warp. A warp calls each of its two
// methods as one:
//
//   read(tile)                  returns what it finds in a tile
//   leave(found, tile, store)   calls `store(address, bits)` for each word of shared memory that
//                               the first block is to get: as many for one tile as for another
//
// Every thread of the cluster calls this, after `wait_for_start`. It returns true in the first block, which
// needs a barrier and `await_summary` before it reads those words.
template <class Scanner>
__device__ __forceinline__ bool scan_tiles(Scanner&& scanner, int size, Cluster cluster) {
  const int tiles = count_tiles(size);
  // The shuffle tells the compiler that the warp stays together.
#pragma unroll 1
  for (int tile = __shfl_sync(~0u, cluster.first_tile(), 0); tile < tiles;
       tile += cluster.blocks * warps()) {
    const auto result = scanner.scan_tile(tile);
    if (cluster.blocks == 1) scanner.store_result(result, tile, store_local);
    else scanner.store_result(result, tile, send_to_first_block);
  }
  if (cluster.blocks > 1 && warp() == warps() - 1) {
    u32 words = 0;
    scanner.store_result({}, 0, [&](void*, u32) { ++words; });
    words = warp_sum(words) * cluster.own_tiles(tiles);
    if (lane() == 0) mbarrier_expect_bytes(4 * words);
  }
  return cluster.rank() == 0;
}
