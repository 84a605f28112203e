// How the warps of one or several blocks divide a row's tiles among themselves.
#pragma once
#include "core/reduce.cuh"
#include "row/logits.cuh"

// The blocks that scan one row. Several are launched as a thread block cluster; with one block, no
// cluster instruction runs. A kernel that scans starts by constructing this.
struct Cluster {
  int blocks;

  __device__ explicit Cluster(int blocks) : blocks(blocks) {
    if (blocks == 1) return;
    if (threadIdx.x == 0) mbarrier_init(blocks);
    cluster_arrive();
  }

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  // Tiles go to the blocks in reverse order, since the first block has other work to do.
  __device__ int first_tile() const { return warp() * blocks + (blocks - 1 - rank()); }
  __device__ int own_tiles(int tiles) const { return (tiles + rank()) >> (__ffs(blocks) - 1); }

  // Waits until all the blocks have started. Every thread calls this, after some set-up that hides
  // the wait. It empties the L1 cache.
  __device__ void wait_for_start() const {
    if (blocks > 1) cluster_wait();
  }

  // A barrier across the blocks, after which each sees the global writes that the others have
  // fenced. Every thread calls this, after `wait_for_start`.
  __device__ void sync() const {
    if (blocks > 1) cluster_arrive(), cluster_wait();
  }

  // Starts a warp's first loads, for a kernel that must wait for something else before it scans.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    logits.prefetch_slab(first_tile() * SLAB);
  }

  // Waits for the other blocks' results. The first block calls this after a scan, before it reads
  // what the scan left in shared memory.
  __device__ void await_summary() const {
    if (blocks > 1) mbarrier_wait();
  }

  // Gives every block the first block's `value`. Every thread of the cluster calls this, once at
  // most.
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

  // A block that does not scan calls this before it exits. The blocks need not agree on whether to
  // scan, and they may disagree if another stream is changing the state that they decide by.
  __device__ void skip_scan() const {
    if (blocks == 1 || threadIdx.x) return;
    mbarrier_expect_bytes(0);
    if (rank() == 0) mbarrier_wait();
  }
};

__device__ __forceinline__ void store_local(void* to, u32 bits) { *static_cast<u32*>(to) = bits; }

// Runs a Scanner over a row of `size` ids, with one warp for each tile. A Scanner has two methods,
// each of which a whole warp calls:
//
//   scan_tile(tile)                    reads a tile, and returns a result
//   store_result(result, tile, store)  calls `store(address, bits)` for each word that the first
//                                      block's shared memory is to get; every tile must store
//                                      the same number of words
//
// Every thread of the cluster calls this, after `wait_for_start`. It returns true in the first
// block, which needs a barrier and `await_summary` before it reads the stored words.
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
