// A warp's small matrix product, C[16][8] += A[16][k] B[8][k]^T, on words of any float type.
//
// The lanes form 8 quads of 4. The lanes of quad g together hold rows g and g + 8 of A and row g of
// B, two words of each row for each lane. Which of a row's k elements a lane holds is up to the
// caller, as long as it is the same for A and B. So a lane can load 16 consecutive bytes, and no
// operand has to pass through shared memory.
//
//   a = {row g's first word, row g + 8's first, row g's second, row g + 8's second}
//   b = {row g's first word, its second}
//   c = {C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1]}, in lane t of quad g
#pragma once
#include "layers/pack.cuh"

__device__ __forceinline__ int quad() { return lane() / 4; }
__device__ __forceinline__ int lane_in_quad() { return threadIdx.x % 4; }

// The whole warp calls these two, and each quad gets its own result.
__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// This serves the types for which a card has no tensor cores.
template <class T>
__device__ __forceinline__ void mma_by_shuffles(float (&c)[4], const u32 (&a)[4],
                                                const u32 (&b)[2]) {
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
    Pack<T> rows, columns;  // each has two of its kind, whose words alternate as in `a`
    unrolled<4>([&](int w) {
      rows.words[w] = __shfl_sync(~0u, a[w], 4 * quad() + t);
      columns.words[w] = __shfl_sync(~0u, b[w / 2], 4 * (2 * lane_in_quad() + w % 2) + t);
    });
    constexpr int n = Pack<T>::per_word;
    unrolled<4>([&](int i) {
      unrolled<2 * n>([&](int k) {
        const int first = k / n * 2 * n + k % n;
        c[i] = fmaf(rows[first + i / 2 * n], columns[first + i % 2 * n], c[i]);
      });
    });
  }
}

// Tensor cores read only a float's first 11 significant bits. So each float is split in two, and
// three products give about 21 bits. They are added to `c` outside the tensor cores, which
// truncate.
template <class T>
__device__ __forceinline__ void mma_in_halves(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const auto low = [](u32 word) {
    return __float_as_uint(__uint_as_float(word) - __uint_as_float(word & 0xffffe000));
  };
  float sum[4] = {};
  tensor_core_mma<4, false>(sum, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, b);
  tensor_core_mma<4, false>(sum, a, {low(b[0]), low(b[1])});
  tensor_core_mma<4, false>(sum, a, b);
  unrolled<4>([&](int i) { c[i] += sum[i]; });
}

// The whole warp calls this.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (!HAS_TENSOR_CORES<sizeof(T), IS_BFLOAT<T>>) mma_by_shuffles<T>(c, a, b);
  else if constexpr (sizeof(T) == 4) mma_in_halves<T>(c, a, b);
  else tensor_core_mma<2, IS_BFLOAT<T>>(c, a, b);
}

// As `mma`, with a pack of each of the lane's three rows.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const Pack<T>& upper, const Pack<T>& lower,
                                    const Pack<T>& b) {
  unrolled<2>([&](int half) {
    const int w = 2 * half;
    mma<T>(c, {upper.words[w], lower.words[w], upper.words[w + 1], lower.words[w + 1]},
           {b.words[w], b.words[w + 1]});
  });
}
