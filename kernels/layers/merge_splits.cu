// Finishes an attention whose keys were split among several blocks. A block takes one head of one
// token, and a thread four features.
#include "layers/partial_softmax.cuh"

struct MergeSplitsArgs {
  const float* parts;  // [rows, tokens, heads, splits, part_size]
  Array sinks;         // may be null
  Array out;           // rows are (head, token, batch row)
  int tokens, heads, splits, part_size, features;
};

template <class T>
__global__ void merge_splits(const GRID_CONSTANT MergeSplitsArgs a) {
  let_next_kernel_start();
  const u32 head = blockIdx.x % a.heads, token = blockIdx.x / a.heads, feature = 4 * threadIdx.x;
  const RowIndex row(head, token % a.tokens, token / a.tokens);
  const char* out = opaque(a.out.data + a.out.offset(row) + feature * a.out.step);
  const float* first_part = a.parts + i64(blockIdx.x) * a.splits * a.part_size;
  await_earlier_kernels();
  if (feature >= a.features) return;

  constexpr int in_flight = 8;
  PartialSoftmax whole = PartialSoftmax::of_sink(a.sinks, head);
  for (int first = 0; first < a.splits; first += in_flight) {
    PartialSoftmax parts[in_flight];
    unrolled<in_flight>([&](int i) {
      if (first + i < a.splits)
        parts[i] = PartialSoftmax::load(first_part + (first + i) * a.part_size, feature);
    });
    whole.add(parts);
  }
  whole.store_result<T>(out, a.out.step, a.features - feature);
}
