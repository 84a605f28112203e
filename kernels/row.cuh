// A row of logits with its edits: a mask, or the penalties of penalties.cuh.
#pragma once
#include "logits.cuh"

// A grammar's bitmask for one row. It is the simplest `Edits`: a type whose `fetch` starts the
// loads for the chunk that holds an id, and whose `apply` changes up to a chunk of values.
struct Bitmask {
  const char* words;
  i64 step;
  int count;  // of words; negative if there is no mask

  using Fetched = u32;
  __device__ bool active() const { return count >= 0; }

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

// Logits with their edits, which are applied on each load: an edited row is never stored.
template <class T, class Edits>
struct Row {
  Logits<T> logits;
  Edits edits;
  bool edited;

  __device__ float at(int id) const {
    float x = logits.at(id);
    if (edited) edits.template apply<1>(edits.fetch(id), id, &x);
    return x;
  }

  // Calls `visit(key)` for each token with a key of `bound` or more, in the chunk at `first` and
  // in those that fold onto it. Keys count ids from `base`.
  template <class F>
  __device__ __forceinline__ void visit_chunks(int first, u32 base, Key bound, F visit) const {
    const float least = value_of(bound);
    for (; first < logits.size; first += FOLD) {
      typename Edits::Fetched fetched = {};
      if (edited) fetched = edits.fetch(first);
      float x[CHUNK];
      logits.template load<1>(first).unpack(0, x);
      if (edited) edits.template apply<CHUNK>(fetched, first, x);
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        if (!(x[i] >= least)) continue;  // also skips NaN
        const Key key = make_key(level_of(x[i]), base + first + i);
        if (key >= bound) visit(key);
      }
    }
  }
};
