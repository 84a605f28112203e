// A row of logits with its edits: a mask, or the penalties of rules/penalties.cuh.
#pragma once
#include "row/logits.cuh"

// What happens to some of a share's tokens in one slab, a bit for each.
struct EditBits {
  u32 banned;
  uint4 planes;  // each has one bit of the tokens' marks

  __device__ u32 marked() const { return planes.x | planes.y | planes.z | planes.w; }

  __device__ u32 mark(int n) const {
    return (planes.x >> n & 1) + (planes.y >> n & 1) * 2 + (planes.z >> n & 1) * 4 +
           (planes.w >> n & 1) * 8;
  }
};

// A grammar's bitmask for one row. It is the simplest `Edits`: a type with `fetch` and the last
// three methods.
struct Bitmask {
  const char* words;
  i64 step;
  int count;  // of words; negative if there is no mask

  // For chunks of one share, from the one at id `first`.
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

  // A bit for each of 32 ids, which is set if it is not allowed.
  __device__ u32 banned_word(int word) const {
    return count < 0 ? 0 : word < count ? ~load_global((const u32*)(words + word * step)) : ~0u;
  }

  // What a logit becomes without a mark and with one, and whether the second can be larger.
  __device__ float unmarked_value(float x) const { return x; }
  __device__ float marked_value(float x, u32, int) const { return x; }
  __device__ bool may_raise() const { return false; }
};

__device__ __forceinline__ Bitmask row_mask(const Array& bitmask, int words, RowIndex row) {
  return {
      .words = words < 0 ? nullptr : &bitmask.at<char>(row), .step = bitmask.step, .count = words};
}

// A chunk's nth value by selects, so that the chunk stays in registers.
template <class T>
__device__ __forceinline__ float nth_value(const PackedChunks<T, 1>& x, int n) {
  const auto pair = [&](int first) { return n & 1 ? x[first + 1] : x[first]; };
  const float low = n & 2 ? pair(2) : pair(0), high = n & 2 ? pair(6) : pair(4);
  return n & 4 ? high : low;
}

// Logits with their edits, which are applied on each load: an edited row is never stored.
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

  // For the nth token of an EditBits, unless it is banned.
  __device__ __forceinline__ float value(float x, const EditBits& edit, int n, int id) const {
    return edit.marked() >> n & 1 ? edits.marked_value(x, edit.mark(n), id)
                                  : edits.unmarked_value(x);
  }

  __device__ __forceinline__ float at(u32 id) const {
    const float x = logits.at(id);
    const EditBits edit = fetch<1>(id - id % CHUNK);
    return edit.banned >> id % CHUNK & 1 ? -INF : value(x, edit, id % CHUNK, id);
  }

  // Reads a share's part of a slab, from id `first` on, for Edits whose `unmarked_value` changes nothing.
  // Calls `stored(slab)`, then `unedited(slab)` with the edited tokens hidden, then
  // `marked(value, id)` for each of those that is not banned, or at least those that reach `least`.
  template <class F, class G, class H>
  __device__ __forceinline__ void read_slab(int first, F stored, G unedited, H marked,
                                            float least = -INF) const {
    Slab slab = logits.template load<LANE_CHUNKS>(first);
    const EditBits edit = fetch<LANE_CHUNKS>(first);
    stored(slab);
    u32 wanted = ~edit.banned;
    if (least > -INF && edit.marked() && !edits.may_raise()) wanted &= slab.at_least(least);
    if (const u32 hidden = edit.banned | edit.marked()) slab.mask_out(hidden);
    unedited(slab);
    // After a long prompt nearly all marks are 1, which is quicker as a constant.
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

  // Calls `visit(key)` for each token with a key of `bound` or more, in the chunk at `first` and
  // in those that fold onto it. Keys count ids from `base`.
  template <class F>
  __device__ __forceinline__ void visit_chunks(int first, u32 base, Key bound, F visit) const {
    const float least = value_of(bound);
#pragma unroll 1
    for (; first < logits.size; first += TILE_STRIDE) {
      const PackedChunks<T, 1> chunk = logits.template load<1>(first);
      const EditBits edit = fetch<1>(first);
      u32 hits = edits.may_raise() ? edit.marked() : 0;
#pragma unroll
      for (int n = 0; n < CHUNK; ++n) hits |= (edits.unmarked_value(chunk[n]) >= least) << n;
      // Lanes take their nth hits together, wherever those lie.
      for (hits &= ~edit.banned & 0xff; hits; hits &= hits - 1) {
        const int n = __ffs(hits) - 1;
        const float x = value(nth_value(chunk, n), edit, n, first + n);
        const Key key = make_key(to_ordered(x), base + first + n);
        if (key >= bound && x == x) visit(key);
      }
    }
  }
};
