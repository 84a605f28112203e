// Peaks (maxima) and sums of softmax weights, for a lane, a tile and a row. Every sum follows a
// fixed tree, so its rounding does not depend on the launch.
#pragma once
#include "core/reduce.cuh"
#include "core/softmax.cuh"

// A lane's running peak and sum of weights. The sum is rescaled whenever the peak rises.
struct OnlineSoftmax {
  float peak = -INF, sum = 0;

  // Adds `values[0]` to `values[N - 1]`, of which `top` is the largest.
  template <bool PropagateNan, int N, class Values>
  __device__ __forceinline__ void add(const Values& values, float top, float scale) {
    add<PropagateNan, N, false>(values, top, scale, [](float, float) {});
  }

  // Adds a lane's 32 values of a slab. The scan's speed is limited by its instruction count, so
  // this guards against +inf and NaN only once it has met one.
  template <bool PropagateNan, class Slab>
  __device__ __forceinline__ void add_slab(const Slab& slab, float scale) {
    const float top = slab.template peak<true>(), best = float_max<true>(peak, top);
    if (best < INF) return add<PropagateNan, 32, true>(slab, top, scale, [](float, float) {});
    if (!PropagateNan) return add<false, 32>(slab, slab.template peak<false>(), scale);
    // If the peak is +inf, only +inf has any weight. If it is NaN, the sum is never used.
    sum = fmaf(sum, Weights{best, scale}.of(peak), __popc(slab.at_least(INF))), peak = best;
  }

  // Adds N values, and calls `visit(weight, its exponent)` for each. `BelowInf` promises that
  // neither the values nor the peak are +inf or NaN, which saves an instruction for each value and
  // changes no bit.
  template <bool PropagateNan, int N, bool BelowInf, class Values, class F>
  __device__ __forceinline__ void add(const Values& values, float top, float scale, F visit) {
    const Weights weights{float_max<PropagateNan>(peak, top), scale};
    if (scale) {
      // With a finite base, saturating makes the weight of +inf 1, and that of NaN 0. If the peak
      // is +inf, the offset makes the weight of every finite value 0.
      const Weights finite{clamp_finite(weights.best), scale};
      const float offset = !BelowInf && weights.best == INF ? -256 : 0;
      float parts[2];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float exponent = finite.exponent(values[i], offset);
        const float weight = BelowInf ? fast_exp2(exponent) : __saturatef(fast_exp2(exponent));
        visit(weight, exponent);
        parts[i % 2] = i < 2 ? weight : parts[i % 2] + weight;
      }
      sum = fmaf(sum, weights.of(peak), N > 1 ? parts[0] + parts[1] : parts[0]);
    }
    peak = weights.best;
  }

  // Combines the lanes into the tile's peak, as ordered bits, and the bits of its sum. `ordered` is
  // this lane's peak. The whole warp calls this.
  __device__ uint2 warp_reduce(u32 ordered, float scale) const {
    const u32 top = warp_max(ordered);
    if (!scale) return {top, 0};
    return {top,
            __float_as_uint(warp_sum(ieee_mul(sum, Weights{from_ordered(top), scale}.of(peak))))};
  }
};

// What a scan finds out about each tile of a row.
struct alignas(16) TileStats {
  u32 peak[TILES];  // as ordered bits, in which NaN is above everything
  union {
    float sum[TILES];    // the sum of the weights, relative to the tile's peak
    u32 peak_id[TILES];  // set by a greedy scan, in the tiles that reach the row's peak
  };

  // Returns the address of a tile's peak or of its second word (`sum` or `peak_id`), so that two
  // lanes can store one each.
  __device__ u32* word(bool second, int tile) { return (second ? peak_id : peak) + tile; }

  // Makes a tile empty, as those past the row's end must be.
  __device__ void clear(int tile) { peak[tile] = ORDERED_NEG_INF, sum[tile] = 0; }
};

// The whole warp calls each function below, and each lane takes four consecutive tiles.
__device__ __forceinline__ u32 row_peak(const TileStats& tiles) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  return warp_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
}

__device__ __forceinline__ u32 row_peak_id(const TileStats& tiles, u32 peak) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  const uint4 ids = reinterpret_cast<const uint4*>(tiles.peak_id)[lane()];
  const auto id = [&](u32 ordered, u32 found) { return ordered == peak ? found : ~0u; };
  return warp_min(min(min(id(peaks.x, ids.x), id(peaks.y, ids.y)),
                      min(id(peaks.z, ids.z), id(peaks.w, ids.w))));
}

__device__ __forceinline__ void tile_weights(const TileStats& tiles, Weights weights,
                                             float (&out)[4]) {
  const uint4 peaks = reinterpret_cast<const uint4*>(tiles.peak)[lane()];
  const float4 sums = reinterpret_cast<const float4*>(tiles.sum)[lane()];
  out[0] = ieee_mul(sums.x, weights.of(from_ordered(peaks.x)));
  out[1] = ieee_mul(sums.y, weights.of(from_ordered(peaks.y)));
  out[2] = ieee_mul(sums.z, weights.of(from_ordered(peaks.z)));
  out[3] = ieee_mul(sums.w, weights.of(from_ordered(peaks.w)));
}

__device__ __forceinline__ float row_weight(const TileStats& tiles, Weights weights) {
  float four[4];
  tile_weights(tiles, weights, four);
  return warp_sum(four[0] + four[1] + (four[2] + four[3]));
}
