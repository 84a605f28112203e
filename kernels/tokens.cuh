// A scanned row as a Source of keys for select.cuh. The row itself is `shared<R>()`.
#pragma once
#include "scan.cuh"

// Each share's peak with its highest id: a key that the share's best token reaches.
struct SharePeaks {
  int size;

  __device__ int count() const { return 32 * count_tiles(size); }
  __device__ Key key(int share) const { return make_key(share_peaks()[share], last_id(share, size)); }

  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    __syncthreads();
    for (int share = threadIdx.x; share < count(); share += blockDim.x)
      if (key(share) >= bound) visit(key(share));
    __syncthreads();
  }

  // A key that k tokens reach, or WORST. No logit is read.
  __device__ __forceinline__ Key bound(float best, int k) const {
    if (k > count()) return WORST;
    if (k > SHORT_LIST) return select(shared<Summary>().selection, *this, WORST, Weights{best, 0}, k);
    Key mine = 0;
#pragma unroll 4
    for (int share = threadIdx.x; share < count(); share += blockDim.x) mine = max(mine, key(share));
    return bound_from_threads(mine, best, k);
  }
};

template <class R>
struct Tokens {
  __device__ static const R& row() { return shared<R>(); }
  __device__ static int tiles() { return count_tiles(row().logits.size); }
  __device__ static SharePeaks peaks() { return {row().logits.size}; }

  // Lists the shares that may reach the bound, then spreads their chunks over the block.
  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    const int shares = 32 * tiles();
    u32& picked = shared<Summary>().picked;
    u16* list = share_list(shares);
    if (threadIdx.x == 0) picked = 0;
    __syncthreads();
    for (int first = 4 * threadIdx.x; first < shares; first += 4 * blockDim.x) {
      const uint4 four = *reinterpret_cast<const uint4*>(share_peaks() + first);
      const u32 levels[4] = {four.x, four.y, four.z, four.w};
      u32 hits = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) hits |= (make_key(levels[i], first_id(first + i)) >= bound) << i;
      if (!hits) continue;
      for (u32 place = atomicAdd(&picked, u32(__popc(hits))); hits; hits &= hits - 1)
        list[place++] = first + __ffs(hits) - 1;
    }
    __syncthreads();
    const u32 chunks = CHUNKS * picked;
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x)
      row().visit_chunks(nth_id(list[i / CHUNKS], i % CHUNKS * CHUNK), 0, bound, visit);
    __syncthreads();
  }
};

struct ShortList {
  Key keys[SHORT_LIST];
};
static_assert(MAX_TOP_LOGPROBS <= SHORT_LIST);

// Fills the block's ShortList with the best k tokens, best first, and returns how many there are.
template <class R>
__device__ __noinline__ int list_best(float best, int k) {
  Selection& s = shared<Summary>().selection;
  const Key bound = Tokens<R>::peaks().bound(best, min(k, SHORT_LIST));
  const int count = gather_best(s, Tokens<R>(), bound, best, k, s.list, RANKED);
  rank_keys(s.list, count, shared<ShortList>().keys, k);
  return min(count, k);
}

// The lowest id at the row's peak. A warp calls as one.
template <class R>
__device__ __forceinline__ u32 find_peak(u32 peak) {
  const R& row = Tokens<R>::row();
  const Tiles& tiles = shared<Summary>().tiles;
  u32 id = ~0u;
  for (u32 from = 0;;) {
    u32 tile = TILES;
    for (int i = 4 * lane() + 3; i >= 4 * lane(); --i)
      if (i >= from && i < Tokens<R>::tiles() && tiles.peak[i] == peak) tile = i;
    tile = warp_min(tile);
    if (tile == TILES) return id;
    from = tile + 1;
    u32 lanes = __ballot_sync(~0u, share_peaks()[tile * 32 + lane()] == peak);
    for (; lanes; lanes &= lanes - 1) {
      const u32 share = tile * 32 + __ffs(lanes) - 1;
      if (first_id(share) > id) return id;
      for (int token = nth_id(share, lane()); token < row.logits.size; token += FOLD)
        if (level_of(row.at(token)) == peak) id = min(id, u32(token));
      id = warp_min(id);
    }
  }
}
