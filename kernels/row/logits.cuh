// Loading logits as the caller stores them, with any float type, stride and alignment.
#pragma once
#include "core/reduce.cuh"
#include "row/shares.cuh"

// How logits of type T are held in 32-bit words. float64 is rounded to float32 as it is loaded.
template <class T>
struct WordFormat {
  static constexpr int per_word = 1;          // elements in a word
  static constexpr u32 neg_inf = 0xff800000;  // a word in which every element is -inf
  __device__ static u32 read(const char* from) {
    return __float_as_uint(to_float(load_global((const T*)from)));
  }
  __device__ static float element(u32 word, int) { return __uint_as_float(word); }
};

struct PairFormat {
  static constexpr int per_word = 2;
  __device__ static u32 read(const char* from) { return load_global((const u16*)from); }
};

template <>
struct WordFormat<bfloat16> : PairFormat {
  static constexpr u32 neg_inf = 0xff80ff80;
  __device__ static float element(u32 word, int i) {
    return __uint_as_float(i ? word & 0xffff0000 : word << 16);
  }
};

template <>
struct WordFormat<float16> : PairFormat {
  static constexpr u32 neg_inf = 0xfc00fc00;
  __device__ static float element(u32 word, int i) { return half_to_float(word >> 16 * i); }
};

// Some of a share's chunks in registers, with 16-bit values still packed in pairs.
template <class T, int Chunks>
struct PackedChunks {
  using W = WordFormat<T>;
  static constexpr bool is_bfloat = W::neg_inf == WordFormat<bfloat16>::neg_inf;
  u32 words[Chunks * CHUNK / W::per_word];

  __device__ __forceinline__ float operator[](int n) const {
    return W::element(words[n / W::per_word], n % W::per_word);
  }

  // Sets value n to -inf wherever bit n of `bits` is set.
  __device__ __forceinline__ void mask_out(u32 bits) {
#pragma unroll
    for (int n = 0; n < Chunks * CHUNK; ++n) {
      const u32 part = W::per_word == 1 ? ~0u : 0xffffu << n % 2 * 16;
      if (bits >> n & 1)
        words[n / W::per_word] = (words[n / W::per_word] & ~part) | (W::neg_inf & part);
    }
  }

  // Returns a mask whose bit n is set if value n is `least` or more.
  __device__ __forceinline__ u32 at_least(float least) const {
    u32 bits = 0;
#ifdef HAS_PAIR_COMPARE
    if constexpr (W::per_word == 2) {
      u32 halves[2] = {};  // each has 8 even values' bits in its low half, and 8 odd ones' above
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

  // Returns a mask of the tokens whose keys are `bound` or more. The chunks must be a share's part
  // of one slab, starting at id `first`.
  __device__ __forceinline__ u32 keys_at_least(Key bound, u32 first) const {
    // A token that ties with the bound's value passes only if its id is at most the bound's id.
    const u32 ordered = bound >> 32, id = id_of(bound), distance = id - first;
    u32 bits = at_least(from_ordered(ordered + (id < first + nth_offset(31))));
    if (distance < nth_offset(31) && id >= first) {
      const u32 tied_count =
          distance / CHUNK_STRIDE * CHUNK + min(distance % CHUNK_STRIDE + 1, u32(CHUNK));
      bits |= at_least(from_ordered(ordered)) & (1u << tied_count) - 1;
    }
    return bits;
  }

  // Returns the largest value in `Count` chunks, starting at chunk `first`.
  template <bool PropagateNan, int Count = Chunks>
  __device__ __forceinline__ float peak(int first = 0) const {
#ifdef HAS_PAIR_MAX
    if constexpr (W::per_word == 2) {
      const u32* from = words + first * CHUNK / 2;
      u32 maxima[2] = {from[0], from[1]};
#pragma unroll
      for (int i = 2; i < Count * CHUNK / 2; ++i)
        maxima[i % 2] = pair_max<PropagateNan, is_bfloat>(maxima[i % 2], from[i]);
      const u32 top = pair_max<PropagateNan, is_bfloat>(maxima[0], maxima[1]);
      return float_max<PropagateNan>(W::element(top, 0), W::element(top, 1));
    } else
#endif
    {
      float maxima[2] = {(*this)[first * CHUNK], (*this)[first * CHUNK + 1]};
#pragma unroll
      for (int n = 2; n < Count * CHUNK; ++n)
        maxima[n % 2] = float_max<PropagateNan>(maxima[n % 2], (*this)[first * CHUNK + n]);
      return float_max<PropagateNan>(maxima[0], maxima[1]);
    }
  }
};

// One row of logits in global memory. Ids from `size` on read as -inf.
template <class T>
struct Logits {
  using W = WordFormat<T>;
  const char* data;
  i64 step;
  int size;
  int vector_end;  // the ids below this may be read 16 bytes at a time

  Logits() = default;

  __device__ Logits(const char* data, i64 step, int size) : data(data), step(step), size(size) {
    const bool aligned = sizeof(T) <= 4 && step == sizeof(T) && u64(data) % 16 == 0;
    vector_end = !aligned ? 0 : size % CHUNK ? size / SLAB * SLAB : size;
  }

  __device__ float at(u32 id) const {
    return W::element(id < size ? W::read(data + id * step) : W::neg_inf, 0);
  }

  // Reads a logit without a bounds check, so the id must be in the row.
  __device__ float at_unchecked(u32 id) const { return read(data + id * step); }
  __device__ static float read(const char* from) { return W::element(W::read(from), 0); }

  // Prefetches the slab that starts at id `first`. The whole warp calls this.
  __device__ void prefetch_slab(int first) const {
    if (const int id = first + lane() * (SLAB / 32); id < size) prefetch(data + id * step);
  }

  // Prefetches a share's part of the first slab of its tile.
  __device__ void prefetch_share(u32 share) const {
#pragma unroll
    for (int n = 0; n < 32; n += CHUNK)
      if (const int id = nth_id(share, n); id < size) prefetch(data + id * step);
  }

  // Loads consecutive chunks of one share, starting with the chunk at id `first`, which must be in
  // the row. All the loads are issued before any result is used.
  template <int Chunks>
  __device__ __forceinline__ PackedChunks<T, Chunks> load(int first) const {
    PackedChunks<T, Chunks> loaded;
    u32* words = loaded.words;
    const int remaining = size - first;
    if (first < vector_end) {
      constexpr int vectors = CHUNK / W::per_word / 4;  // 16-byte loads in a chunk
      const uint4* from = reinterpret_cast<const uint4*>(data + first * sizeof(T));
#pragma unroll
      for (int i = 0; i < Chunks * vectors; ++i) {
        const int chunk = i / vectors;
        uint4 v{W::neg_inf, W::neg_inf, W::neg_inf, W::neg_inf};
        if (chunk == 0 || chunk * CHUNK_STRIDE < remaining)
          v = load_global(from + chunk * 32 * vectors + i % vectors);
        words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
      }
    } else {
      const char* from = data + first * step;
#pragma unroll
      for (int i = 0; i < Chunks * CHUNK; ++i) {
        u32 bits = W::per_word == 2 ? u16(W::neg_inf) : W::neg_inf;
        if (i / CHUNK * CHUNK_STRIDE + i % CHUNK < remaining) bits = W::read(from);
        from = opaque(from + (i % CHUNK < CHUNK - 1 ? step : (CHUNK_STRIDE - CHUNK + 1) * step));
        words[i / W::per_word] = i % W::per_word ? words[i / W::per_word] + (bits << 16) : bits;
      }
    }
    return loaded;
  }
};
