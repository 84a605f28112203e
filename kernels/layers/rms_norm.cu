// out = x / sqrt(mean(x^2) + eps) * (weight + offset) + residual. A block takes one row.
#include "layers/pack.cuh"

struct RmsNormArgs {
  Array x, weight, residual, out;  // `residual` may be null
  RowShape shape;
  int width;
  float eps, offset;
};

template <class T, bool Aligned>
__global__ void __launch_bounds__(1024) rms_norm(const GRID_CONSTANT RmsNormArgs a) {
  const RowIndex row = row_index_of(a.shape, blockIdx.x);
  const auto x = row_of<T, Aligned>(a.x, row, a.width);
  const auto out = row_of<T, Aligned>(a.out, row, a.width);
  const auto weight = row_of<T, Aligned>(a.weight, 0, a.width);
  const auto residual = row_of<T, Aligned>(a.residual, row, a.residual.data ? a.width : 0);
  let_next_kernel_start();
  if (threadIdx.x == 0 && blockIdx.x == 0) weight.prefetch_to_l2();
  await_earlier_kernels();

  // Most rows have one pack for each thread, whose three loads are then in flight together.
  const int first = threadIdx.x * Pack<T>::size, stride = blockDim.x * Pack<T>::size;
  Pack<T> values = x.load(first), weights = weight.load(first), addends = residual.load(first);
  float squares = 0;
  for (int column = first; column < a.width; column += stride) {
    const Pack<T> pack = column == first ? values : x.load(column);
    unrolled<Pack<T>::size>([&](int i) { squares = fmaf(pack[i], pack[i], squares); });
  }
  const float scale = rsqrtf(__fdividef(block_sum(squares), a.width) + a.eps);
  for (int column = first; column < a.width; column += stride) {
    if (column != first)
      values = x.load(column), weights = weight.load(column), addends = residual.load(column);
    out.store(column, Pack<T>::of([&](int i) {
      return values[i] * scale * (weights[i] + a.offset) + addends[i];
    }));
  }
}
