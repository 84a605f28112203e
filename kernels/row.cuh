// A row of logits with its edits: a mask, or the penalties of penalties.cuh.
#pragma once
#include "logits.cuh"

// A grammar's bitmask for one row. It is the simplest `Edits`: a type whose `fetch` starts the
// loads for the chunk that holds an id, and whose `apply` changes up to a chunk of values.
// `touches` is false if neither is needed for that id's share in its slab.
struct Bitmask {
  const char* words;
  i64 step;
  int count;  // of words; negative if there is no mask

  using Fetched = u32;
  __device__ bool active() const { return count >= 0; }
  __device__ bool touches(u32) const { return true; }

  __device__ u32 fetch(u32 id) const {
    u32 word = active() ? 0 : ~0u;
    if (int(id / 32) < count) word = *reinterpret_cast<const u32*>(words + id / 32 * step);
    return word;
  }

  template <int N>
  __device__ __forceinline__ void apply(u32 word, u32 id, float* x) const {
    word >>= id % 32;
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = word >> i & 1 ? x[i] : -INF;
  }
};

__device__ __forceinline__ Bitmask row_mask(const Array& bitmask, int words, RowIndex row) {
  return {bitmask.data + bitmask.offset(row), bitmask.step, words};
}

// x[i] by selects, so that x stays in registers.
__device__ __forceinline__ float nth(const float (&x)[CHUNK], int i) {
  const auto pair = [&](int first) { return i & 1 ? x[first + 1] : x[first]; };
  const float low = i & 2 ? pair(2) : pair(0), high = i & 2 ? pair(6) : pair(4);
  return i & 4 ? high : low;
}

// Logits with their edits, which are applied on each load: an edited row is never stored.
template <class T, class Edits>
struct Row {
  using Slab = Loaded<T, CHUNKS>;
  Logits<T> logits;
  Edits edits;
  bool edited;

  __device__ float at(int id) const {
    float x = logits.at(id);
    if (edited) edits.template apply<1>(edits.fetch(id), id, &x);
    return x;
  }

  // Reads a share's part of a slab, from id `first` on. Calls `as_stored(values, edit)` with all 32
  // values and then, if `edit`, `as_edited(values, first id)` for each chunk.
  template <class F, class G>
  __device__ __forceinline__ void read_slab(int first, F as_stored, G as_edited) const {
    const Slab slab = logits.template load<CHUNKS>(first);
    const bool edit = edited && edits.touches(first);
    typename Edits::Fetched fetched[CHUNKS];
    if (edit) {
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) fetched[i] = edits.fetch(first + i * CHUNK_GAP);
    }
    as_stored(slab, edit);
    if (!edit) return;
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      float x[CHUNK];
      slab.unpack(i, x);
      edits.template apply<CHUNK>(fetched[i], first + i * CHUNK_GAP, x);
      as_edited(x, first + i * CHUNK_GAP);
    }
  }

  // Calls `visit(key)` for each token with a key of `bound` or more, in the chunk at `first` and
  // in those that fold onto it. Keys count ids from `base`.
  template <class F>
  __device__ __forceinline__ void visit_chunks(int first, u32 base, Key bound, F visit) const {
    const float least = value_of(bound);
#pragma unroll 1
    for (; first < logits.size; first += FOLD) {
      const Loaded<T, 1> chunk = logits.template load<1>(first);
      float x[CHUNK];
      typename Edits::Fetched fetched = {};
      if (edited) fetched = edits.fetch(first);
      chunk.unpack(0, x);
      if (edited) edits.template apply<CHUNK>(fetched, first, x);
      u32 hits = 0;
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) hits |= (x[i] >= least) << i;  // also skips NaN
      // Lanes take their nth hits together, wherever those lie.
      for (; hits; hits &= hits - 1) {
        const int i = __ffs(hits) - 1;
        const Key key = make_key(level_of(nth(x, i)), base + first + i);
        if (key >= bound) visit(key);
      }
    }
  }
};
