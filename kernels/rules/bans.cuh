// A bitmap of the tokens that are allowed, and the ban on repeating an n-gram.
#pragma once
#include "rules/history.cuh"

// Sets `words` words to `value`. The whole block calls this, and `words` must be a multiple of 4.
__device__ __forceinline__ void fill_words(u32* to, int words, u32 value) {
#pragma unroll 1
  for (int i = threadIdx.x; i < words / 4; i += blockDim.x)
    reinterpret_cast<uint4*>(to)[i] = {value, value, value, value};
}

// A bit for each token, set if it is allowed, in the layout of a grammar's bitmask. Ids outside the
// vocabulary are ignored, and are never allowed.
struct TokenBitmap {
  u32* words;
  u32 vocab_size;

  __device__ void allow(u32 id) const {
    if (id < vocab_size) atomicOr(words + id / 32, 1u << id % 32);
  }
  __device__ void ban(u32 id) const {
    if (id < vocab_size) atomicAnd(words + id / 32, ~(1u << id % 32));
  }
  __device__ bool has(u32 id) const {
    return id < vocab_size && *(volatile u32*)(words + id / 32) >> id % 32 & 1;
  }
};

__device__ __forceinline__ u64 power(u64 base, u32 exponent) {
  u64 result = 1;
#pragma unroll 1
  for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

// Says whether the `count` ids before index `end` equal the history's last `count` ids. The whole
// warp calls this.
__device__ __forceinline__ bool matches_suffix(const History& history, int end, int count) {
#pragma unroll 1
  for (int back = 1 + lane(); back - lane() <= count; back += 32)
    if (__ballot_sync(~0u, back <= count && history[end - back] != history[history.size() - back]))
      return false;
  return true;
}

// Does what `ban_repeats` does, in time that does not grow with `count`. A prefix sum gives
// the polynomial hash of each window of `count` ids. A window whose hash matches the last window's
// is then compared in full.
__device__ __noinline__ void ban_long_repeats(History history, int count, TokenBitmap allowed) {
  constexpr u64 BASE = 0x9E3779B97F4A7C15;
  const int size = history.size(), per_thread = (size + blockDim.x - 1) / blockDim.x;
  const int first = threadIdx.x * per_thread;
  const u64 span = power(BASE, count), last_weight = power(BASE, size - 1);
  const auto change = [&](int i) -> u64 {  // the hash's change as id i enters the window
    return i < size ? u32(history[i]) * span - (i < count ? 0 : u32(history[i - count])) : 0;
  };
  u64 hash = 0, weight = power(BASE, first);
#pragma unroll 1
  for (int i = first; i < first + per_thread; ++i, weight *= BASE) hash += change(i) * weight;
  const PrefixSum sums = block_prefix_sum(hash);

  hash = sums.before, weight = power(BASE, first);
#pragma unroll 1
  for (int next = first + 1; next <= first + per_thread; ++next, weight *= BASE) {
    hash += change(next - 1) * weight;
    bool is_match = next >= count && next < size && hash * last_weight == sums.total * weight;
    // A periodic history matches everywhere but bans few ids, so ids already banned are skipped.
    while (const u32 lanes = __ballot_sync(~0u, is_match && allowed.has(history[next]))) {
      const int owner = __ffs(lanes) - 1;
      const bool same = matches_suffix(history, __shfl_sync(~0u, next, owner), count);
      if (lane() == owner && same) allowed.ban(history[next]);
      is_match &= lane() != owner;
    }
  }
}

// Bans each id that has followed an earlier occurrence of the history's last `count` ids. The whole
// block calls this.
__device__ __noinline__ void ban_repeats(History history, int count, TokenBitmap allowed) {
  const int size = history.size();
  if (count >= size) return;
  if (count > 16) return ban_long_repeats(history, count, allowed);
  if (count)
    return history.for_each_index_of(history[size - 1], [&](int i) {
      if (i + 1 < size && history.ends_with(history, i + 1, count)) allowed.ban(history[i + 1]);
    });
#pragma unroll 1
  for (int i = threadIdx.x; i < size; i += blockDim.x) allowed.ban(history[i]);
}
