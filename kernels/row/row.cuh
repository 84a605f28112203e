// A row of logits with its edits, which are the kernels' logits processors: a bitmask, or the
// penalties of rules/penalties.cuh.
#pragma once
#include "row/logits.cuh"

// The bans and marks (rules/penalties.cuh) of up to 32 tokens of one share in one slab. Bit n of
// each word belongs to token n.
struct EditBits {
  u32 banned;
  uint4 planes;  // each word holds one of the four bits of the tokens' marks

  __device__ u32 marked() const { return planes.x | planes.y | planes.z | planes.w; }

  __device__ u32 mark(int n) const {
    return (planes.x >> n & 1) + (planes.y >> n & 1) * 2 + (planes.z >> n & 1) * 4 +
           (planes.w >> n & 1) * 8;
  }
};

// A grammar's bitmask for one row. It is the simplest Edits type. Every such type has the methods
// `fetch`, `unmarked_value`, `marked_value` and `may_raise_logits`.
struct Bitmask {
  const char* words;
  i64 step;
  int count;  // the number of words; negative if there is no mask

  // Loads the EditBits of consecutive chunks of one share, starting with the chunk at id `first`.
  template <int Chunks>
  __device__ __forceinline__ EditBits fetch(u32 first) const {
    if (count < 0) return {};
    u32 allowed = 0;
#pragma unroll
    for (int i = 0; i < Chunks; ++i)
      if (const int word = (first + i * CHUNK_STRIDE) / 32; word < count)
        allowed |= load_global((const u8*)words + word * step + first / CHUNK % 4) << i * CHUNK;
    return {~allowed, {}};
  }

  // Returns a bit for each of the 32 ids of a word, which is set if the id is not allowed.
  __device__ u32 banned_word(int word) const {
    return count < 0 ? 0 : word < count ? ~load_global((const u32*)(words + word * step)) : ~0u;
  }

  // These give a logit's edited value if its token has no mark and if it has one, and say whether a
  // mark can make the value larger.
  __device__ float unmarked_value(float x) const { return x; }
  __device__ float marked_value(float x, u32, int) const { return x; }
  __device__ bool may_raise_logits() const { return false; }
};

__device__ __forceinline__ Bitmask row_mask(const Array& bitmask, int words, RowIndex row) {
  return {
      .words = words < 0 ? nullptr : &bitmask.at<char>(row), .step = bitmask.step, .count = words};
}

// Returns a chunk's nth value. It uses selects, since indexing would move the chunk out of
// registers.
template <class T>
__device__ __forceinline__ float nth_value(const PackedChunks<T, 1>& x, int n) {
  const auto pair = [&](int first) { return n & 1 ? x[first + 1] : x[first]; };
  const float low = n & 2 ? pair(2) : pair(0), high = n & 2 ? pair(6) : pair(4);
  return n & 4 ? high : low;
}

// Logits together with their edits. The edits are applied at each load, so an edited row is never
// stored.
template <class T, class Edits>
struct Row {
  using Slab = PackedChunks<T, LANE_CHUNKS>;
  Logits<T> logits;
  Edits edits;
  bool edited;  // whether any token may be banned or marked

  template <int Chunks>
  __device__ __forceinline__ EditBits fetch(int first) const {
    return edited ? edits.template fetch<Chunks>(first) : EditBits{};
  }

  // Returns the edited value of token n of `edit`, whose logit is x. The token must not be banned.
  __device__ __forceinline__ float value(float x, const EditBits& edit, int n, int id) const {
    return edit.marked() >> n & 1 ? edits.marked_value(x, edit.mark(n), id)
                                  : edits.unmarked_value(x);
  }

  __device__ __forceinline__ float at(u32 id) const {
    const float x = logits.at(id);
    const EditBits edit = fetch<1>(id - id % CHUNK);
    return edit.banned >> id % CHUNK & 1 ? -INF : value(x, edit, id % CHUNK, id);
  }

  // Reads a share's part of one slab, starting at id `first`. The Edits' `unmarked_value` must be
  // the identity. It calls `stored(slab)` with the logits as they are stored, then `unedited(slab)`
  // with the banned and marked tokens set to -inf, and then `marked(value, id)` for each marked
  // token that is not banned. It may skip marked tokens whose values are below `least`.
  template <class F, class G, class H>
  __device__ __forceinline__ void read_slab(int first, F stored, G unedited, H marked,
                                            float least = -INF) const {
    Slab slab = logits.template load<LANE_CHUNKS>(first);
    const EditBits edit = fetch<LANE_CHUNKS>(first);
    stored(slab);
    u32 wanted = ~edit.banned;
    if (least > -INF && edit.marked() && !edits.may_raise_logits()) wanted &= slab.at_least(least);
    if (const u32 hidden = edit.banned | edit.marked()) slab.mask_out(hidden);
    unedited(slab);
    // After a long prompt nearly all marks are 1, so those get a quicker loop with a constant mark.
    const u32 higher = edit.planes.y | edit.planes.z | edit.planes.w;
    for (u32 remaining = edit.planes.x & ~higher & wanted; remaining; remaining &= remaining - 1) {
      const int id = first + nth_offset(__ffs(remaining) - 1);
      marked(edits.marked_value(logits.at_unchecked(id), 1, id), id);
    }
    for (u32 remaining = higher & wanted; remaining; remaining &= remaining - 1) {
      const int n = __ffs(remaining) - 1, id = first + nth_offset(n);
      marked(edits.marked_value(logits.at(id), edit.mark(n), id), id);
    }
  }

  // Calls `visit(key)` for each token whose key is `bound` or more, in the chunk at id `first` and
  // in the same chunk of the tile's later slabs. `base` is added to the id in each key.
  template <class F>
  __device__ __forceinline__ void visit_chunks(int first, u32 base, Key bound, F visit) const {
    const float least = value_of(bound);
#pragma unroll 1
    for (; first < logits.size; first += TILE_STRIDE) {
      const PackedChunks<T, 1> chunk = logits.template load<1>(first);
      const EditBits edit = fetch<1>(first);
      u32 hits = edits.may_raise_logits() ? edit.marked() : 0;
#pragma unroll
      for (int n = 0; n < CHUNK; ++n) hits |= (edits.unmarked_value(chunk[n]) >= least) << n;
      // Looping over the hits lets all lanes handle their nth hit together, wherever it lies.
      for (hits &= ~edit.banned & 0xff; hits; hits &= hits - 1) {
        const int n = __ffs(hits) - 1;
        const float x = value(nth_value(chunk, n), edit, n, first + n);
        const Key key = make_key(to_ordered(x), base + first + n);
        if (key >= bound && x == x) visit(key);
      }
    }
  }
};
