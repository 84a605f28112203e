// Plain C++ versions of the functions in kernels/core/intrinsics.cuh, which this file replaces.
#define CUPYDECODE_INTRINSICS
#include "cuda.h"

#define GRID_CONSTANT

inline void await_earlier_kernels() {}
inline void let_next_kernel_start() {}
template <class T> T load_global(const T* address) { return *address; }

template <class S>
S& shared() {
  static char key;
  return *static_cast<S*>(emulator::shared(&key, sizeof(S)));
}

inline char* dynamic_shared() { return emulator::dynamic_shared(); }

inline float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? fraction * 0x1p-24f
                                     : __uint_as_float((exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -size : size;
}

template <bool Bfloat>
unsigned round_to_pair(float low, float high) {
  const auto narrow = [](float x) -> unsigned {
    const unsigned bits = __float_as_uint(x);
    if (x != x) return 0x7fff;
    if (Bfloat) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const float size = fminf(fabsf(x), 65536);
    const int exponent = max(ilogbf(size), -14);
    return (bits >> 16 & 0x8000) + (exponent + 14 << 10) + lrintf(ldexpf(size, 10 - exponent));
  };
  return narrow(low) | narrow(high) << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float ieee_add(float a, float b) { return a + b == a + b ? a + b : NAN; }  // never -NaN
inline float ieee_mul(float a, float b) { return a * b; }
inline float ieee_div(float a, float b) { return a / b; }
inline float min_skipping_nan(float a, float b) { return fminf(a, b); }
inline bool ieee_at_least(float a, float b) { return a >= b; }
inline float ieee_fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float fma_down(float a, float b, float c) {
  const float nearest = fmaf(a, b, c);
  return double(nearest) - c > double(a) * b ? nextafterf(nearest, -INFINITY) : nearest;
}
inline double ieee_to_double(float x) { return x; }
inline float ieee_to_float(double x) { return float(x); }

template <bool PropagateNan>
float float_max(float a, float b) {
  if (a != a || b != b) return PropagateNan ? NAN : a != a ? b : a;
  return max(a, b);
}

#define HAS_PAIR_MAX
template <bool PropagateNan, bool Bfloat>
unsigned pair_max(unsigned a, unsigned b) {
  const auto half = [](unsigned short a, unsigned short b) -> unsigned {
    const float x = Bfloat ? __uint_as_float(a << 16) : half_to_float(a);
    const float y = Bfloat ? __uint_as_float(b << 16) : half_to_float(b);
    if (x != x || y != y) return PropagateNan ? 0x7fff : x != x ? b : a;
    return x < y ? b : a;
  };
  return half(a >> 16, b >> 16) << 16 | half(a, b);
}

#define HAS_BFLOAT_FMA
inline unsigned bfloat_pair_fma(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) {
    const auto of = [&](unsigned pair) { return __uint_as_float(pair >> shift << 16); };
    return fmaf(of(a), of(b), of(c));
  };
  return round_to_pair<true>(half(0), half(16));
}

#define HAS_PAIR_COMPARE
template <bool Bfloat>
unsigned pair_at_least(unsigned pair, float least) {
  const auto half = [&](unsigned short bits) {
    return (Bfloat ? __uint_as_float(bits << 16) : half_to_float(bits)) >= least ? 0xffffu : 0;
  };
  return half(pair >> 16) << 16 | half(pair);
}

inline unsigned warp_max(unsigned x) {
  const unsigned long long* lanes = emulator::exchange(~0u, x);
  for (int lane = 0; lane < 32; ++lane) x = max(x, unsigned(lanes[lane]));
  return x;
}

inline unsigned warp_sum(unsigned x) {
  const unsigned long long* lanes = emulator::exchange(~0u, x);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += unsigned(lanes[lane]);
  return sum;
}

inline const char* opaque(const char* pointer) { return pointer; }
inline void prefetch(const void*) {}

// A prefetch reads its first and last byte, so that one outside an array reaches a guard page.
inline void prefetch_to_l2(const void* address) { *(const volatile char*)address; }
inline void prefetch_bytes_to_l2(const void* address, unsigned bytes) {
  if (((size_t)address | bytes) % 16) __builtin_trap();
  prefetch_to_l2(address), prefetch_to_l2((const char*)address + bytes - 1);
}

template <bool Once>
void load_16_bytes(unsigned (&words)[4], const void* address, bool is_wanted) {
  if (!is_wanted) return;
  const uint4 all = *(const uint4*)address;
  memcpy(words, &all, sizeof all);
}

template <int Bytes, bool Bfloat>
constexpr bool HAS_TENSOR_CORES = true;

template <int Bytes, bool Bfloat>
void tensor_core_mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  constexpr int per_word = 4 / Bytes;
  const auto element = [](unsigned word, int i) {
    if (Bytes == 4) return __uint_as_float(word & 0xffffe000);
    return Bfloat ? __uint_as_float(word >> 16 * i << 16) : half_to_float(word >> 16 * i);
  };
  float rows[3][2 * per_word];  // the lane's elements of A's two rows, and of B's
  for (int k = 0; k < 2 * per_word; ++k) {
    const int w = k / per_word, i = k % per_word;
    rows[0][k] = element(a[2 * w], i), rows[1][k] = element(a[2 * w + 1], i);
    rows[2][k] = element(b[w], i);
  }
  const auto lanes = (decltype(rows)* const*)emulator::exchange(~0u, (size_t)&rows);
  const int quad = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i)
    for (int t = 0; t < 4; ++t)
      for (int k = 0; k < 2 * per_word; ++k)
        c[i] += (*lanes[4 * quad + t])[i / 2][k] * (*lanes[4 * (column + i % 2) + t])[2][k];
  emulator::exchange(~0u, 0);  // Each lane's `rows` must last until all have read them.
}

struct Mbarrier { unsigned long long missing_bytes; };

inline void cluster_arrive() { emulator::cluster_arrive(); }
inline void cluster_wait() { emulator::cluster_wait(); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }
inline void cluster_store(unsigned rank, void* local, unsigned bits) {
  *static_cast<unsigned*>(emulator::in_block(rank, local)) = bits;
}
inline Mbarrier& first_block_mbarrier() {
  return *(Mbarrier*)emulator::in_block(0, &shared<Mbarrier>());
}
// A block that has not yet called `mbarrier_expect_bytes` counts as 2^32 missing bytes.
inline void mbarrier_init(unsigned blocks) {
  shared<Mbarrier>().missing_bytes = (1ull << 32) * blocks;
}
inline void mbarrier_expect_bytes(unsigned bytes) {
  first_block_mbarrier().missing_bytes += bytes - (1ull << 32);
}
inline void mbarrier_wait() { emulator::wait_for_zero(&shared<Mbarrier>().missing_bytes); }

inline void send_to_first_block(void* local, unsigned bits) {
  cluster_store(0, local, bits);
  first_block_mbarrier().missing_bytes -= 4;
}
