// Loading logits as they are stored: any float type, stride and alignment.
#pragma once
#include "core/block.cuh"
#include "row/shares.cuh"

// How each type sits in 32-bit words. float64 is narrowed as it is loaded.
template <class T>
struct Words {
  static constexpr int each = 1;           // elements in a word
  static constexpr u32 none = 0xff800000;  // -inf
  __device__ static u32 read(const char* from) {
    return __float_as_uint(to_float(load_global((const T*)from)));
  }
  __device__ static float element(u32 word, int) { return __uint_as_float(word); }
};

struct Pairs {
  static constexpr int each = 2;
  __device__ static u32 read(const char* from) { return load_global((const u16*)from); }
};

template <>
struct Words<bfloat16> : Pairs {
  static constexpr u32 none = 0xff80ff80;
  __device__ static float element(u32 word, int i) {
    return __uint_as_float(i ? word & 0xffff0000 : word << 16);
  }
};

template <>
struct Words<float16> : Pairs {
  static constexpr u32 none = 0xfc00fc00;
  __device__ static float element(u32 word, int i) { return half_to_float(word >> 16 * i); }
};

// Some of a share's chunks, still packed.
template <class T, int Chunks>
struct Loaded {
  using W = Words<T>;
  static constexpr bool is_bfloat = W::none == Words<bfloat16>::none;
  u32 words[Chunks * CHUNK / W::each];

  __device__ __forceinline__ float operator[](int n) const {
    return W::element(words[n / W::each], n % W::each);
  }

  // Sets to -inf the values whose bits are set.
  __device__ __forceinline__ void hide(u32 bits) {
#pragma unroll
    for (int n = 0; n < Chunks * CHUNK; ++n) {
      const u32 part = W::each == 1 ? ~0u : 0xffffu << n % 2 * 16;
      if (bits >> n & 1) words[n / W::each] = (words[n / W::each] & ~part) | (W::none & part);
    }
  }

  // A bit for each value that is `least` or more.
  __device__ __forceinline__ u32 at_least(float least) const {
    u32 bits = 0;
#ifdef HAS_PAIR_COMPARE
    if constexpr (W::each == 2) {
      u32 halves[2] = {};  // each has the bits of 8 even values low, and of 8 odd ones high
#pragma unroll
      for (int i = 0; i < Chunks * CHUNK / 2; ++i)
        halves[i / 8] |= pair_at_least<is_bfloat>(words[i], least) & 0x20001u << i % 8 * 2;
      bits = u16(halves[0] | halves[0] >> 16) | (halves[1] | halves[1] >> 16) << 16;
    } else
#endif
    {
#pragma unroll
      for (int n = 0; n < Chunks * CHUNK; ++n) bits |= u32(ieee_at_least((*this)[n], least)) << n;
    }
    return bits;
  }

  // For a share's slab from id `first` on: a bit for each token that reaches the bound.
  __device__ __forceinline__ u32 reaching(Key bound, u32 first) const {
    // A tie with the bound passes up to the bound's id.
    const u32 level = bound >> 32, id = id_of(bound), reach = id - first;
    u32 bits = at_least(value_at(level + (id < first + nth_offset(31))));
    if (reach < nth_offset(31) && id >= first) {
      const u32 early = reach / CHUNK_GAP * CHUNK + min(reach % CHUNK_GAP + 1, u32(CHUNK));
      bits |= at_least(value_at(level)) & (1u << early) - 1;
    }
    return bits;
  }

  // The largest value in `Count` chunks from `first` on.
  template <bool NanWins, int Count = Chunks>
  __device__ __forceinline__ float peak(int first = 0) const {
#ifdef HAS_PAIR_MAX
    if constexpr (W::each == 2) {
      const u32* from = words + first * CHUNK / 2;
      u32 tops[2] = {from[0], from[1]};
#pragma unroll
      for (int i = 2; i < Count * CHUNK / 2; ++i)
        tops[i % 2] = larger_pair<NanWins, is_bfloat>(tops[i % 2], from[i]);
      const u32 top = larger_pair<NanWins, is_bfloat>(tops[0], tops[1]);
      return larger<NanWins>(W::element(top, 0), W::element(top, 1));
    } else
#endif
    {
      float tops[2] = {(*this)[first * CHUNK], (*this)[first * CHUNK + 1]};
#pragma unroll
      for (int n = 2; n < Count * CHUNK; ++n)
        tops[n % 2] = larger<NanWins>(tops[n % 2], (*this)[first * CHUNK + n]);
      return larger<NanWins>(tops[0], tops[1]);
    }
  }
};

// A row. Ids from `size` on read as -inf.
template <class T>
struct Logits {
  using W = Words<T>;
  const char* data;
  i64 step;
  int size;
  int packed;  // the ids below this may be read 16 bytes at a time

  Logits() = default;

  __device__ Logits(const char* data, i64 step, int size) : data(data), step(step), size(size) {
    const bool aligned = sizeof(T) <= 4 && step == sizeof(T) && u64(data) % 16 == 0;
    packed = !aligned ? 0 : size % CHUNK ? size / SLAB * SLAB : size;
  }

  __device__ float at(u32 id) const {
    return W::element(id < size ? W::read(data + id * step) : W::none, 0);
  }

  // For an id in the row.
  __device__ float within(u32 id) const { return read(data + id * step); }
  __device__ static float read(const char* from) { return W::element(W::read(from), 0); }

  // Starts to load the slab at id `first`. A warp calls as one.
  __device__ void prefetch_slab(int first) const {
    if (const int id = first + lane() * (SLAB / 32); id < size) prefetch(data + id * step);
  }

  // Starts to load the share's part of its tile's first slab.
  __device__ void prefetch_share(u32 share) const {
#pragma unroll
    for (int n = 0; n < 32; n += CHUNK)
      if (const int id = nth_id(share, n); id < size) prefetch(data + id * step);
  }

  // From the chunk at id `first`, which must be in the row. All loads start before any is used.
  template <int Chunks>
  __device__ __forceinline__ Loaded<T, Chunks> load(int first) const {
    Loaded<T, Chunks> loaded;
    u32* words = loaded.words;
    const int left = size - first;
    if (first < packed) {
      constexpr int vectors = CHUNK / W::each / 4;  // in a chunk
      const uint4* from = reinterpret_cast<const uint4*>(data + first * sizeof(T));
#pragma unroll
      for (int i = 0; i < Chunks * vectors; ++i) {
        const int chunk = i / vectors;
        uint4 v{W::none, W::none, W::none, W::none};
        if (chunk == 0 || chunk * CHUNK_GAP < left)
          v = load_global(from + chunk * 32 * vectors + i % vectors);
        words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
      }
    } else {
      const char* from = data + first * step;
#pragma unroll
      for (int i = 0; i < Chunks * CHUNK; ++i) {
        u32 bits = W::each == 2 ? u16(W::none) : W::none;
        if (i / CHUNK * CHUNK_GAP + i % CHUNK < left) bits = W::read(from);
        from = opaque(from + (i % CHUNK < CHUNK - 1 ? step : (CHUNK_GAP - CHUNK + 1) * step));
        words[i / W::each] = i % W::each ? words[i / W::each] + (bits << 16) : bits;
      }
    }
    return loaded;
  }
};
