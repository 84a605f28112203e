// A query's attention over some of the keys, and how such parts merge into the whole.
//
// A part is an array of floats: its largest score, the sum of exp(score - largest) over its keys,
// and for each feature the sum of the values under those weights.
#pragma once
#include "layers/pack.cuh"

constexpr float LOWEST_SCORE = -3.40282347e38f;  // the peak of a part that saw no key

__device__ __forceinline__ float softmax_weight(float score, float peak) {
  return fast_exp2((score - peak) * 1.44269504f);
}

// One feature of a part.
struct PartialSoftmax {
  float peak = LOWEST_SCORE, total = 0, sum = 0;

  __device__ __forceinline__ void add(const PartialSoftmax& other) {
    const float top = fmaxf(peak, other.peak);
    const float mine = softmax_weight(peak, top), its = softmax_weight(other.peak, top);
    *this = {top, total * mine + other.total * its, sum * mine + other.sum * its};
  }

  __device__ __forceinline__ void add(const float* part, int feature) {
    add({part[0], part[1], part[2 + feature]});
  }

  __device__ __forceinline__ void add_sink(const Array& sinks, int head) {
    add({float_from_bits(sinks, load_float_bits(sinks, &sinks.at<char>(0, head))), 1, 0});
  }

  __device__ __forceinline__ float result() const { return total == 0 ? 0 : __fdividef(sum, total); }
};
