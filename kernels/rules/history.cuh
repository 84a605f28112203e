// A request's history, which is its prompt followed by its output, and ways to search it.
#pragma once
#include "core/reduce.cuh"

// A phrase is a sequence of ids, such as a bad word or a stop sequence. Phrases are stored one
// after another, and this is one id of them. A phrase's last id is stored complemented, together
// with the number of ids before it. `flatten_sequences` in cupydecode/_requests/gpu.py writes them.
struct PhraseId {
  int bits;

  __device__ bool last() const { return bits < 0; }
  __device__ int id() const { return u32(last() ? ~bits : bits) % (1u << ID_BITS); }
  __device__ int before() const { return ~bits >> ID_BITS; }  // valid only if `last()`
};

struct Phrases {
  const int* ids;

  __device__ PhraseId at(int i) const { return {ids[i]}; }
  __device__ int operator[](int i) const { return at(i).id(); }
};

// The ids that are stored in a slot, followed by some that are not: a beam's tokens, or drafts. A
// prompt may hold placeholders outside the vocabulary, so check an id before using it as an index.
struct History {
  const int* stored;  // aligned and padded to 16 bytes
  const int* appended;
  int stored_count, appended_count;

  __device__ int size() const { return stored_count + appended_count; }
  __device__ int operator[](int i) const {
    return i < stored_count ? load_global(stored + i) : appended[i - stored_count];
  }

  // Returns how many of the history's last ids, up to `most`, equal the ids just before `ids[end]`.
  template <class Ids>
  __device__ int match_length(const Ids& ids, int end, int most) const {
    most = min(most, min(end, size()));
    int count = 0;
#pragma unroll 1
    while (count < most && (*this)[size() - 1 - count] == ids[end - 1 - count]) ++count;
    return count;
  }

  // Says whether the history ends with the `count` ids before `ids[end]`.
  template <class Ids>
  __device__ bool ends_with(const Ids& ids, int end, int count) const {
    return match_length(ids, end, count) == count;
  }

  // Calls `visit(index)` for each occurrence of `id`. The block's threads share the work.
  template <class F>
  __device__ __forceinline__ void for_each_index_of(int id, F visit) const {
    const int vectors = (stored_count + 3) / 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < vectors; first += IN_FLIGHT * blockDim.x) {
      u32 hits = 0;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const int vector = min(first + i * int(blockDim.x), vectors - 1);
        const uint4 v = load_global(reinterpret_cast<const uint4*>(stored) + vector);
        hits |= ((v.x == id) | (v.y == id) << 1 | (v.z == id) << 2 | (v.w == id) << 3) << 4 * i;
      }
      for (; hits; hits &= hits - 1) {
        const int n = __ffs(hits) - 1, index = 4 * (first + n / 4 * blockDim.x) + n % 4;
        if (index < stored_count) visit(index);
      }
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < appended_count; i += blockDim.x)
      if (appended[i] == id) visit(stored_count + i);
  }
};
