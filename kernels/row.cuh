// One row of logits: how its ids are grouped, and how they are loaded and masked.
//
//   chunk   8 consecutive ids: one 16-byte load of 16-bit logits
//   slab    1,024 consecutive ids: what a warp loads at once, four chunks a lane
//   tile    slabs t, t + 128, t + 256...; below 131,072 ids, simply slab t
//   share   what one lane loads of a tile:
//
//             ids    0..7  8..15 ... 248..255 | 256..263 ... | 512..519 ... | 768..775 ...
//             lane    0      1          31    |    0         |    0         |    0
//
// The grouping depends on the id alone, so results do not depend on the launch or the dtype.
#pragma once
#include "order.cuh"

constexpr int CHUNK_GAP = 32 * CHUNK;     // ids between a lane's chunks within a slab
constexpr int CHUNKS = SLAB / CHUNK_GAP;  // a lane's chunks in a slab
constexpr int FOLD = TILES * SLAB;        // ids between a tile's slabs
constexpr int SHARES = TILES * 32;        // in a row, at most

__device__ __forceinline__ int count_tiles(int size) { return min((size + SLAB - 1) / SLAB, TILES); }
__device__ __forceinline__ int first_id(u32 share) { return share / 32 * SLAB + share % 32 * CHUNK; }

// The id of a share's nth token within one slab.
__device__ __forceinline__ int nth_id(u32 share, u32 n) {
  return first_id(share) + n / CHUNK * CHUNK_GAP + n % CHUNK;
}

// No token of the share has a higher id. The share itself may have fewer.
__device__ __forceinline__ int last_id(u32 share, int size) {
  return nth_id(share, 31) + (size - 1) / FOLD * FOLD;
}

// A bit for each of four shares, from `first` on, that may hold a key of `bound` or more. `peaks`
// are their best levels, and keys count ids from `base`.
__device__ __forceinline__ u32 reaching(const u32* peaks, int first, u32 base, Key bound) {
  const uint4 four = *reinterpret_cast<const uint4*>(peaks);
  const u32 levels[4] = {four.x, four.y, four.z, four.w};
  u32 hits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    hits |= (make_key(levels[i], base + first_id(first) + i * CHUNK) >= bound) << i;
  return hits;
}

// How each type sits in 32-bit words.
template <class T>
struct Words {
  static constexpr u32 none = 0xff800000;  // -inf
  __device__ static float element(const u32* words, int i) { return __uint_as_float(words[i]); }
  __device__ static float read(const char* from) { return to_float(__ldg((const T*)from)); }
};

template <>
struct Words<bfloat16> {
  static constexpr u32 none = 0xff80ff80;
  __device__ static float element(const u32* words, int i) {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
  }
  __device__ static float read(const char* from) { return to_float(bfloat16{__ldg((const u16*)from)}); }
};

template <>
struct Words<float16> {
  static constexpr u32 none = 0xfc00fc00;
  __device__ static float element(const u32* words, int i) {
    return half_to_float(words[i / 2] >> i % 2 * 16);
  }
  __device__ static float read(const char* from) { return half_to_float(__ldg((const u16*)from)); }
};

// A row's logits as they are stored. Ids from `size` on read as -inf.
template <class T>
struct Logits {
  const char* data;
  i64 step;
  int size;

  __device__ float at(int id) const {
    return id < size ? Words<T>::read(data + id * step) : -INF;
  }

  // One or more of a lane's chunks, from id `first` on. All loads start before any is used.
  template <int N>
  __device__ __forceinline__ void load(int first, float (&x)[N]) const {
    constexpr int chunks = N / CHUNK, vectors = CHUNK * sizeof(T) / 16;
    const bool whole = size % CHUNK == 0 || first + (chunks - 1) * CHUNK_GAP + CHUNK <= size;
    if (sizeof(T) <= 4 && step == sizeof(T) && u64(data) % 16 == 0 && whole) {
      constexpr u32 none = Words<T>::none;
      u32 words[4 * chunks * vectors];
#pragma unroll
      for (int i = 0; i < chunks * vectors; ++i) {
        const int id = first + i / vectors * CHUNK_GAP;
        const uint4* from = reinterpret_cast<const uint4*>(data + id * sizeof(T)) + i % vectors;
        const uint4 v = id < size ? __ldg(from) : uint4{none, none, none, none};
        words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = Words<T>::element(words, i);
    } else {
      const char* from = data + first * step;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int offset = i / CHUNK * CHUNK_GAP + i % CHUNK;
        x[i] = offset < size - first ? Words<T>::read(from + offset * step) : -INF;
      }
    }
  }
};

// A grammar's bitmask for one row. It is the simplest `Edits`: a type whose `fetch` starts the
// loads for the chunk that holds an id, and whose `apply` changes up to a chunk of values.
struct Bitmask {
  const char* words;
  i64 step;
  int count;  // of words; negative if there is no mask

  using Fetched = u32;
  __device__ bool active() const { return count >= 0; }

  __device__ u32 fetch(u32 id) const {
    if (int(id / 32) >= count) return active() ? 0 : ~0u;
    return *reinterpret_cast<const u32*>(words + id / 32 * step);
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

  // As Logits::load. `see_raw` is called before the edits.
  template <int N, class F>
  __device__ __forceinline__ void load(int first, float (&x)[N], F see_raw) const {
    constexpr int chunks = N / CHUNK;
    const bool edit = edited;
    typename Edits::Fetched fetched[chunks] = {};
#pragma unroll
    for (int i = 0; i < chunks; ++i)
      if (edit) fetched[i] = edits.fetch(first + i * CHUNK_GAP);
    logits.load(first, x);
    see_raw();
    if (!edit) return;
#pragma unroll
    for (int i = 0; i < chunks; ++i)
      edits.template apply<CHUNK>(fetched[i], first + i * CHUNK_GAP, x + i * CHUNK);
  }

  // Calls `visit(key)` for each token with a key of `bound` or more, in the chunk at `first` and
  // in those that fold onto it. Keys count ids from `base`.
  template <class F>
  __device__ __forceinline__ void visit_chunks(int first, u32 base, Key bound, F visit) const {
    const float least = value_of(bound);
    for (; first < logits.size; first += FOLD) {
      float x[CHUNK];
      load(first, x, [] {});
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        if (!(x[i] >= least)) continue;  // also skips NaN
        const Key key = make_key(level_of(x[i]), base + first + i);
        if (key >= bound) visit(key);
      }
    }
  }
};
