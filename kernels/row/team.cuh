// How the warps of one or several blocks share out a row's tiles.
#pragma once
#include "core/block.cuh"
#include "row/logits.cuh"

// A row's blocks, which are a cluster if there are several. A kernel starts by making one.
struct Team {
  int blocks;

  __device__ explicit Team(int blocks) : blocks(blocks) {
    if (blocks == 1) return;
    if (threadIdx.x == 0) inbox_open();
    cluster_arrive();
  }

  __device__ int row() const { return blockIdx.x >> (__ffs(blocks) - 1); }
  __device__ int rank() const { return blockIdx.x & (blocks - 1); }
  // The first block, which has more to do, comes last.
  __device__ int first_tile() const { return warp() * blocks + (blocks - 1 - rank()); }

  // Every thread calls this, after some set-up that hides the wait. It empties the L1 cache.
  __device__ void meet() const {
    if (blocks > 1) cluster_wait();
  }

  // Starts a warp's first loads, for a kernel that must wait for something else before it scans.
  template <class T>
  __device__ void prefetch_row(const Logits<T>& logits) const {
    const int id = first_tile() * SLAB + lane() * (SLAB / 32);
    if (id < logits.size) prefetch(logits.data + id * logits.step);
  }

  // The first block calls this between `scan_row` and its first look at the Summary.
  __device__ void await_summary() const {
    if (blocks > 1) inbox_wait();
  }
};
