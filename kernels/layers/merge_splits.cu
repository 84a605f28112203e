// Finishes an attention whose keys were split among several blocks. A block takes one head of one
// token, and a thread one feature.
#include "layers/partial_softmax.cuh"

struct MergeSplitsArgs {
  const float* parts;  // [rows, tokens, heads, splits, 2 + features]
  Array sinks;         // may be null
  Array out;           // rows are (head, token, batch row)
  int tokens, heads, splits, features;
};

template <class T>
__global__ void merge_splits(const GRID_CONSTANT MergeSplitsArgs a) {
  const u32 head = blockIdx.x % a.heads, token = blockIdx.x / a.heads, feature = threadIdx.x;
  const RowIndex row(head, token % a.tokens, token / a.tokens);
  let_next_kernel_start();
  await_earlier_kernels();
  if (feature >= a.features) return;

  PartialSoftmax whole;
  if (a.sinks.data) whole.add_sink(a.sinks, head);
  constexpr int in_flight = 16;
  for (int first = 0; first < a.splits; first += in_flight) {
    PartialSoftmax parts[in_flight];
    unrolled<in_flight>([&](int i) {
      const float* part = a.parts + (i64(blockIdx.x) * a.splits + first + i) * (2 + a.features);
      if (first + i < a.splits) parts[i] = {part[0], part[1], part[2 + feature]};
    });
    unrolled<in_flight>([&](int i) { whole.add(parts[i]); });
  }
  store_float(a.out.at<T>(row, feature), whole.result());
}
