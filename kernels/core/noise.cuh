// Random numbers as a pure function of a seed, a step, a stream and what they are used for.
#pragma once
#include "core/reduce.cuh"

// Philox4x32-10 (Salmon et al., 2011).
__device__ __forceinline__ uint4 philox(uint4 counter, u64 key) {
  u32 low = key, high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const u64 first = u64(counter.x) * 0xD2511F53, second = u64(counter.z) * 0xCD9E8D57;
    counter = {u32(second >> 32) ^ counter.y ^ low, u32(second),
               u32(first >> 32) ^ counter.w ^ high, u32(first)};
  }
  return counter;
}

// Makes an Exp(1) variate from 32 random bits. It is never zero and never infinite. Small variates
// win races, so they are made from the uniforms near 0, which have the finest resolution.
__device__ __forceinline__ float exponential(u32 bits) {
  const float u = fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  // This is -log(1 - u). The fast logarithm's error is absolute, so a series is used near 0.
  const float series = u * (1 + u * (1 / 2.f + u * (1 / 3.f + u * (1 / 4.f + u * (1 / 5.f)))));
  return u < 1 / 16.f ? series : -__logf(1 - u);
}

// The random numbers of one draw. A draw is made of exponential races, a form of the Gumbel-max
// trick: each entrant gets an Exp(1) variate, and the largest weight / variate wins. An entrant
// therefore wins with probability proportional to its weight.
struct Noise {
  u64 seed, step;
  u32 stream;

  // Returns the random bits of entrants 4 * group to 4 * group + 3 in a race. The race numbers from
  // 32 to 4,095 are unused.
  __device__ uint4 bits(u32 race, u32 group) const {
    return philox({race << 20 | group, stream, u32(step), u32(step >> 32)}, seed);
  }

  __device__ float variate(u32 race, u32 entrant) const {
    const uint4 four = bits(race, entrant / 4);
    return exponential(entrant & 2 ? (entrant & 1 ? four.w : four.z)
                                   : (entrant & 1 ? four.y : four.x));
  }
};

// Packs an entrant's weight / variate with its number. The largest result wins the race, and
// `entrant_of` gives its number back.
__device__ __forceinline__ u64 race_result(u32 entrant, float weight, float variate) {
  return u64(__float_as_uint(__fdividef(weight, variate))) << 32 | ~entrant;
}

__device__ __forceinline__ u32 entrant_of(u64 result) { return ~u32(result); }
