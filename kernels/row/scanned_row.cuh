// A scanned row as a KeySource for core/select.cuh. It reads only the shares whose peaks reach the
// bound. The row itself must be in `shared<R>()`.
#pragma once
#include "row/scan.cuh"

// A key for each share, made of its peak and its highest id. The share's best token has that key or
// a larger one.
struct SharePeaks {
  int size;

  __device__ int count() const { return 32 * count_tiles(size); }
  __device__ u32 ordered(int share) const { return share_peaks()[share]; }
  __device__ Key key(int share) const { return make_key(ordered(share), last_id(share, size)); }
};

template <class R>
struct ScannedRow {
  __device__ static const R& row() { return shared<R>(); }
  __device__ static int tiles() { return count_tiles(row().logits.size); }

  // Reads one edited logit. It is not inlined, for callers that are rare or that would otherwise
  // each hold a copy of the code.
  __device__ __noinline__ static float value(u32 id) { return row().at(id); }

  // Divides the shares among the threads, and calls `visit(n, peak)` for each of this thread's
  // shares, which is `own_share(n)`. Neighbouring shares go to different threads, and the constant
  // stride saves address arithmetic.
  static constexpr int STRIDE = MAX_SHARES / 8;
  template <class F>
  __device__ __forceinline__ static void for_own_peaks(F visit) {
    const int shares = 32 * tiles();
#pragma unroll 1
    for (int n = 0, first = threadIdx.x; first < min(shares, STRIDE); n += 8, first += blockDim.x)
      unrolled<8>([&](int i) {
        visit(n + i, shares - first > i * STRIDE ? share_peaks()[first + i * STRIDE] : 0);
      });
  }

  __device__ static int own_share(u32 n) {
    return threadIdx.x + n / 8 * blockDim.x + n % 8 * STRIDE;
  }

  // Fills `share_list` with the shares that may hold a key of `bound` or more, and calls
  // `visit(share, its peak)` for each. Setting `contended` is quicker if there may be many. The
  // whole block calls this.
  template <class F>
  __device__ __forceinline__ static void list_shares(Key bound, F visit, bool contended = false) {
    const int shares = 32 * tiles();
    u32& listed_shares = shared<ScanSummary>().listed_shares;
    if (threadIdx.x == 0) listed_shares = 0;
    u32 hits = 0;  // a bit for each visited share, with the latest in the lowest bit
    int visited = 0;
    for_own_peaks(
        [&](int n, u32 peak) { hits = 2 * hits + (peak >= u32(bound >> 32)), visited = n + 1; });
    __syncthreads();
    for (; hits; hits &= hits - 1) {
      const int share = own_share(visited - __ffs(hits));
      const u32 peak = share_peaks()[share];
      if (make_key(peak, first_id(share)) < bound) continue;
      share_list(shares)[atomic_next_index(&listed_shares, contended)] = share;
      visit(share, peak);
    }
    __syncthreads();
  }

  __device__ __noinline__ static void list_shares(Key bound) {
    list_shares(bound, [](int, u32) {});
  }

  // Spreads the chunks of the listed shares over the block's threads, and calls
  // `visit(share, the chunk's first id)` for each.
  template <class F>
  __device__ __forceinline__ static void for_each_listed_chunk(F visit) {
    const u16* list = share_list(32 * tiles());
    const u32 chunks = LANE_CHUNKS * shared<ScanSummary>().listed_shares;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x) {
      const int share = list[i / LANE_CHUNKS];
      visit(share, nth_id(share, i % LANE_CHUNKS * CHUNK));
    }
    __syncthreads();
  }

  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    list_shares(bound);
    for_each_listed_chunk([&](int, int first) { row().visit_chunks(first, 0, bound, visit); });
  }
};

// Recomputes, from the row with its present edits, each share's peak that is `ordered` or more. NaN
// is ignored. The whole block calls this, after a barrier.
template <class R>
__device__ __forceinline__ void recompute_peaks(u32 ordered) {
  const auto recompute = [](int share, int first) {
    Key best = 0;
    ScannedRow<R>::row().visit_chunks(first, 0, MIN_FINITE_KEY,
                                      [&](Key key) { best = max(best, key); });
    atomicMax(share_peaks() + share, u32(best >> 32));
  };
  ScannedRow<R>::list_shares(make_key(ordered, ~0u),
                             [](int share, u32) { share_peaks()[share] = ORDERED_NEG_INF; });
  ScannedRow<R>::for_each_listed_chunk(recompute);
}
