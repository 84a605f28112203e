// Reading and writing a model's numbers: one at a time, or a pack of 16 bytes at a time.
#pragma once
#include "core/reduce.cuh"

template <class T> constexpr bool IS_BFLOAT = false;
template <> constexpr bool IS_BFLOAT<bfloat16> = true;

template <class T>
__device__ __forceinline__ void store_float(T& to, float x) {
  if constexpr (sizeof(T) == 4) to = x;
  else to.bits = round_to_pair<IS_BFLOAT<T>>(x, 0);
}

// These two read an element of an array of any of the three float types. They are apart so that
// other loads can start before the first has to be waited for.
__device__ __forceinline__ u32 load_float_bits(const Array& array, const char* address) {
  return array.itemsize == 4 ? load_global((const u32*)address) : load_global((const u16*)address);
}

__device__ __forceinline__ float float_from_bits(const Array& array, u32 bits) {
  if (array.itemsize == 4) return __uint_as_float(bits);
  return array.kind == 'B' ? __uint_as_float(bits << 16) : half_to_float(bits);
}

// Consecutive elements of a row, as they lie in memory.
template <class T>
struct Pack {
  static constexpr int per_word = 4 / sizeof(T), size = 4 * per_word;
  u32 words[4];

  __device__ __forceinline__ float operator[](int i) const {
    const u32 word = words[i / per_word];
    if constexpr (per_word == 1) return __uint_as_float(word);
    else if constexpr (IS_BFLOAT<T>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    else return half_to_float(word >> i % 2 * 16);
  }

  // Returns the pack whose element i is `value(i)`, rounded.
  template <class Value>
  __device__ __forceinline__ static Pack of(Value value) {
    Pack pack;
    unrolled<4>([&](int w) {
      if constexpr (per_word == 1) pack.words[w] = __float_as_uint(value(w));
      else pack.words[w] = round_to_pair<IS_BFLOAT<T>>(value(2 * w), value(2 * w + 1));
    });
    return pack;
  }
};

// A row of `width` elements, `step` bytes apart. If it is `Aligned`, it is contiguous and made of
// whole packs at multiples of 16 bytes, so that a pack is one access.
template <class T, bool Aligned>
struct PackedRow {
  static constexpr int per_word = Pack<T>::per_word;
  char* data;
  i64 step;
  int width;

  // Returns the pack that starts at `column`, with zeros past the row's end. `Once` says that no
  // other thread of the multiprocessor will read it.
  template <bool Once = false>
  __device__ __forceinline__ Pack<T> load(int column) const {
    Pack<T> pack = {};
    if constexpr (Aligned) {
      load_16_bytes<Once>(pack.words, (const T*)data + column, column < width);
    } else {
      unrolled<Pack<T>::size>([&](int i) {
        if (column + i >= width) return;
        const char* from = data + (column + i) * step;
        const u32 bits = per_word == 1 ? *(const u32*)from : *(const u16*)from;
        pack.words[i / per_word] |= bits << i % per_word * 16;
      });
    }
    return pack;
  }

  // `column` must lie inside the row. Elements past its end are not stored.
  __device__ __forceinline__ void store(int column, const Pack<T>& pack) const {
    const u32(&words)[4] = pack.words;
    if constexpr (Aligned) {
      *(uint4*)((T*)data + column) = {words[0], words[1], words[2], words[3]};
    } else {
      unrolled<Pack<T>::size>([&](int i) {
        if (column + i < width) store_float(*(T*)(data + (column + i) * step), pack[i]);
      });
    }
  }

  __device__ __forceinline__ void prefetch_to_l2() const {
    if (Aligned && width) prefetch_bytes_to_l2(data, width * sizeof(T));
  }
};

template <class T, bool Aligned>
__device__ __forceinline__ PackedRow<T, Aligned> row_of(const Array& array, RowIndex row,
                                                        int width) {
  return {array.data + array.offset(row), array.step, width};
}
