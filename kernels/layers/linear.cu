// The product of a few tokens and a weight matrix, with the norm before it and the bias, gate and
// residual after it.
//
// The time goes into reading the weights, so they go straight from memory to the tensor cores. A
// block takes a few rows of a matrix, and its warps share out the columns. It asks the L2 cache for
// those rows before it waits for the kernel ahead of it, so memory is busy between kernels too.
//
// An RMS norm's scale is one number for each token, so it can be applied after the product.
#include "layers/mma.cuh"

struct LinearMatrix {
  Array weight;  // rows are (output, expert)
  Array bias;    // rows are experts; may be null
  int outputs, first_tile;  // a block takes one tile
  u32 out_column;
};

struct LinearArgs {
  LinearMatrix first, second, third;  // their outputs lie side by side in `out`
  Array gate, norm;                   // `gate` is laid out as `first.weight`; both may be null
  Array x, residual, experts, out;    // rows are tokens; `residual` and `experts` may be null
  RowShape shape;                     // of the blocks of tokens, which lie along the innermost axis
  u32 token_blocks, inner_tokens;
  int width, expert_count, activation;
  int prefetched;  // a block asks the L2 cache for this many columns ahead of those that it reads
  float eps, inverse_width;
  i64 stamps;
  bool adds_one;  // whether the norm's weights are offset by 1
};

__device__ __forceinline__ float activate(int activation, float x) {
  if (activation == ACTIVATION_GELU) return 0.5f * x * erfcf(-0.70710678f * x);
  if (activation == ACTIVATION_RELU) return x < 0 ? 0 : x;
  // The other two are x times a sigmoid, since 1 + tanh(y) is 2 sigmoid(2 y).
  const float y = activation == ACTIVATION_SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  return __fdividef(x, 1 + fast_exp2(-1.44269504f * y));
}

// Returns x * weight, or x * (weight + 1), rounded once.
template <class T>
__device__ __forceinline__ Pack<T> weighted(Pack<T> x, const Pack<T>& weight, bool adds_one) {
#ifdef HAS_BFLOAT_FMA
  if constexpr (IS_BFLOAT<T>) {
    unrolled<4>([&](int w) {
      x.words[w] = bfloat_pair_fma(x.words[w], weight.words[w], adds_one ? x.words[w] : 0);
    });
    return x;
  }
#endif
  return Pack<T>::of([&](int i) { return x[i] * (weight[i] + adds_one); });
}

// A block's work: `8 * RowGroups` rows of weights times `8 * TokenGroups` tokens. With a gate, the
// second half of the rows are the gate's. Each lane has `Depth` packs of each row in flight.
//
// A token or a row past the end stands for the last one, and its results are not stored.
template <class T, bool Aligned, int RowGroups, int TokenGroups, int Depth, int Warps>
struct LinearBlock {
  using Row = PackedRow<T, Aligned>;
  static constexpr int rows = 8 * RowGroups, tokens = 8 * TokenGroups, threads = 32 * Warps;
  static constexpr int pack = Pack<T>::size, batch = Warps * Depth * 4 * pack;

  struct WarpSums {
    float products[Warps][tokens][rows + 2];
    float squares[Warps][8];
  };

  const LinearArgs& a;
  const bool is_gated = RowGroups > 1 && a.gate.data, is_normed = TokenGroups == 1 && a.norm.data;
  const LinearMatrix* matrix;
  RowIndex first_token = 0;
  int token_count, first_output, output_count;
  int expert = 0, width = a.width;  // if there is no such expert, they are -1 and 0
  Row weights[RowGroups], x[TokenGroups];  // these are the rows of the lane's quad
  Pack<T> w[Depth][RowGroups];

  __device__ __forceinline__ LinearBlock(const LinearArgs& a) : a(a) {
    int tile = blockIdx.x;
    if (a.token_blocks > 1) {
      first_token = row_index_of(a.shape, blockIdx.x % a.token_blocks);
      tile = blockIdx.x / a.token_blocks;
    }
    if (!a.experts.data) first_token.inner *= tokens;
    token_count = a.experts.data ? 1 : min(a.inner_tokens - u32(first_token.inner), u32(tokens));
    matrix = &a.first + (tile >= a.second.first_tile) + (tile >= a.third.first_tile);
    const int most = is_gated ? rows / 2 : rows;
    first_output = (tile - matrix->first_tile) * most;
    output_count = min(matrix->outputs - first_output, most);
  }

  __device__ __forceinline__ void choose_expert() {
    const u64 chosen = a.experts.integer(first_token);
    if (chosen < u64(a.expert_count)) expert = chosen;
    else expert = -1, width = 0;
  }

  __device__ __forceinline__ char* token_row(const Array& array, int token) const {
    const i64 start = a.token_blocks > 1 ? array.offset(first_token) : 0;
    return array.data + start + token * array.stride[0];
  }

  __device__ __forceinline__ void locate_rows() {
    unrolled<RowGroups>([&](int r) {
      const bool is_gate = is_gated && r >= RowGroups / 2;
      const int output = min(8 * (is_gate ? r - RowGroups / 2 : r) + quad(), output_count - 1);
      const Array& from = is_gate ? a.gate : matrix->weight;
      weights[r] = row_of<T, Aligned>(from, RowIndex(u32(first_output + output), expert), width);
    });
    unrolled<TokenGroups>([&](int t) {
      x[t] = {(char*)opaque(token_row(a.x, min(8 * t + quad(), token_count - 1))), a.x.step, width};
    });
  }

  // The whole block calls this, and one lane asks for each row.
  __device__ __forceinline__ void prefetch_weights(int column, int count) const {
    if (quad() % Warps == warp() && lane_in_quad() == 0)
      unrolled<RowGroups>([&](int r) { weights[r].prefetch_to_l2(column, count); });
  }

  __device__ __forceinline__ void prefetch_norm_and_bias() const {
    if (threadIdx.x != threads - 1) return;
    if (is_normed && blockIdx.x == 0) row_of<T, Aligned>(a.norm, 0, width).prefetch_to_l2(0, width);
    if (matrix->bias.data && expert >= 0) prefetch_to_l2(&matrix->bias.at<T>(expert, first_output));
  }

  // Returns where a lane's load d of a batch starts. Two such loads of a quad cover a cache line.
  __device__ __forceinline__ static int column(int start, int d) {
    return start + ((d / 2 * Warps + warp()) * 8 + d % 2 * 4 + lane_in_quad()) * pack;
  }

  __device__ __forceinline__ void load_weights(int start) {
    unrolled<Depth>([&](int d) {
      unrolled<RowGroups>([&](int r) { w[d][r] = weights[r].template load<true>(column(start, d)); });
    });
  }

  // The whole block calls this. Each warp's sums are in shared memory after the next barrier.
  __device__ __forceinline__ void multiply() {
    const Row norm = row_of<T, Aligned>(a.norm, 0, width);
    float sums[RowGroups][(TokenGroups + 1) / 2][4] = {}, squares[4] = {};
    for (int start = 0; start < width; start += batch) {
      Pack<T> h[Depth][TokenGroups + 1] = {}, factors[Depth];
      if (TUNE_EARLY < 2) load_weights(start);
      unrolled<Depth>([&](int d) {
        unrolled<TokenGroups>([&](int t) { h[d][t] = x[t].load(column(start, d)); });
      });
      if (is_normed) {
        unrolled<Depth>([&](int d) { factors[d] = norm.load(column(start, d)); });
        unrolled<Depth>([&](int d) {
          mma(squares, h[d][0], {}, h[d][0]);
          h[d][0] = weighted(h[d][0], factors[d], a.adds_one);
        });
      }
      unrolled<Depth>([&](int d) {
        unrolled<RowGroups>([&](int r) {
          unrolled<(TokenGroups + 1) / 2>([&](int t) {
            mma(sums[r][t], h[d][2 * t], h[d][2 * t + 1], w[d][r]);
          });
        });
      });
      if (TUNE_EARLY >= 2) load_weights(start + batch);
    }

    WarpSums& found = shared<WarpSums>();
    unrolled<RowGroups>([&](int r) {
      unrolled<2 * TokenGroups>([&](int i) {
        found.products[warp()][i / 2 * 8 + quad()][8 * r + 2 * lane_in_quad() + i % 2] =
            sums[r][i / 4][i % 4];
      });
    });
    if (is_normed && lane_in_quad() == quad() / 2)  // The sums of squares are on the diagonal.
      found.squares[warp()][quad()] = quad() % 2 ? squares[1] : squares[0];
  }

  __device__ __forceinline__ T& result_in(const Array& array, int token, int output) const {
    return *(T*)(token_row(array, token) + (matrix->out_column + first_output + output) * array.step);
  }

  // Adds up the warps' sums for one result, and stores it.
  __device__ __forceinline__ void finish(int token, int output) const {
    const WarpSums& found = shared<WarpSums>();
    T bias = {}, residual = {};
    if (a.residual.data) residual = result_in(a.residual, token, output);
    if (matrix->bias.data && expert >= 0) bias = matrix->bias.at<T>(expert, first_output + output);
    T& out = result_in(a.out, token, output);
    float y = 0, gate = 0, squares = 0;
    unrolled<Warps>([&](int w) {
      y += found.products[w][token][output];
      if (is_gated) gate += found.products[w][token][rows / 2 + output];
      if (is_normed) squares += found.squares[w][token];
    });
    const float scale = is_normed && width ? rsqrtf(squares * a.inverse_width + a.eps) : 1;
    y = y * scale + to_float(bias);
    if (is_gated) y *= activate(a.activation, gate * scale);
    store_float(out, y + to_float(residual));
  }
};

#if TUNE_STAMP
#define STAMP(i) if (threadIdx.x == 0) { u64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); ((u64*)a.stamps)[blockIdx.x * 8 + i] = t; if (i == 0) { u32 s; asm volatile("mov.u32 %0, %%smid;" : "=r"(s)); ((u64*)a.stamps)[blockIdx.x * 8 + 7] = s; } }
#else
#define STAMP(i)
#endif
template <class T, bool Aligned, int RowGroups, int TokenGroups, int Depth, int Warps, int Blocks>
__global__ void __launch_bounds__(32 * Warps, Blocks) linear(const GRID_CONSTANT LinearArgs a) {
  using Block = LinearBlock<T, Aligned, RowGroups, TokenGroups, Depth, Warps>;
#if TUNE_TRIGGER == 0
  let_next_kernel_start();
#endif
  STAMP(0);
  Block block(a);
  if (a.experts.data) await_earlier_kernels(), block.choose_expert();
  block.locate_rows();
  if (TUNE_EARLY % 2 && blockIdx.x < 132 * Blocks) block.prefetch_weights(TUNE_EARLY / 2 * Block::batch, a.prefetched);
  if (TUNE_EARLY >= 2) block.load_weights(0);
  block.prefetch_norm_and_bias();
  const int output = threadIdx.x % Block::rows, first = threadIdx.x / Block::rows;
  const int token_count = output < block.output_count ? block.token_count : 0;
  const bool adds = a.residual.data && first < token_count;
  const char* residual = adds ? opaque((char*)&block.result_in(a.residual, first, output)) : nullptr;
  STAMP(1);
  await_earlier_kernels();
  STAMP(2);
#if TUNE_TRIGGER == 1
  let_next_kernel_start();
#endif

  if (adds) prefetch(residual);
  if (TUNE_NORM && block.is_normed && threadIdx.x * 128 / sizeof(T) < a.width) prefetch(&a.norm.at<T>(0, threadIdx.x * 128 / sizeof(T)));
  block.multiply();
#if TUNE_TRIGGER == 2
  let_next_kernel_start();
#endif
  STAMP(3);
  __syncthreads();
  STAMP(4);
#pragma unroll 1
  for (int token = first; token < token_count; token += Block::threads / Block::rows)
    block.finish(token, output);
  STAMP(5);
}
