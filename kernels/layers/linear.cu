// The product of a few tokens and a weight matrix, with the norm before it and the bias, gate and
// residual after it.
//
// The time goes into reading the weights, so they go straight from memory to the tensor cores. A
// block takes a few rows of a matrix, and its warps share out the columns. An RMS norm's scale is
// one number for each token, so it is applied after the product.
//
// A small product takes about as long as one warp needs for its instructions. So all addresses are
// worked out while the kernel ahead still runs.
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
  float eps, inverse_width;
  bool adds_one;     // whether the norm's weights are offset by 1
  bool reads_early;  // whether the weights may be read before the kernel ahead has ended
};

__device__ __noinline__ float gelu(float x) { return 0.5f * x * erfcf(-0.70710678f * x); }

__device__ __forceinline__ float activate(int activation, float x) {
  if (activation == ACTIVATION_GELU) return gelu(x);
  // Two are x times a sigmoid, since 1 + tanh(y) is 2 sigmoid(2 y).
  const float y = activation == ACTIVATION_SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  const float smooth = __fdividef(x, 1 + fast_exp2(-1.44269504f * y));
  return activation != ACTIVATION_RELU ? smooth : x < 0 ? 0 : x;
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
  static constexpr int rows = 8 * RowGroups, tokens = 8 * TokenGroups;
  static constexpr int pack = Pack<T>::size, batch = Warps * Depth * 4 * pack;
  // A thread finishes one output of `results` tokens, which are `token_step` apart.
  static constexpr int token_step = 32 * Warps / rows;
  static constexpr int results = (tokens + token_step - 1) / token_step;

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
  Pack<T> loaded[Depth][RowGroups];
  const char *out_at = nullptr, *residual_at = nullptr, *bias_at = nullptr;  // of the first result
  T bias = {}, residuals[results] = {};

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

  __device__ __forceinline__ const char* address(const Array& array, u32 token, u32 column) const {
    const i64 start = a.token_blocks > 1 ? array.offset(first_token) : 0;
    return opaque(array.data + start + token * array.stride[0] + column * array.step);
  }

  __device__ __forceinline__ void locate_weights() {
    unrolled<RowGroups>([&](int r) {
      const bool is_gate = is_gated && r >= RowGroups / 2;
      const int output = min(8 * (is_gate ? r - RowGroups / 2 : r) + quad(), output_count - 1);
      const Array& from = is_gate ? a.gate : matrix->weight;
      weights[r] = row_of<T, Aligned>(from, RowIndex(u32(first_output + output), expert), width);
    });
  }

  __device__ __forceinline__ static int own_token(int i) {
    return threadIdx.x / rows + i * token_step;
  }
  __device__ __forceinline__ static int own_output() { return threadIdx.x % rows; }

  __device__ __forceinline__ void locate_tokens() {
    unrolled<TokenGroups>([&](int t) {
      x[t] = {(char*)address(a.x, min(8 * t + quad(), token_count - 1), 0), a.x.step, width};
    });
    if (is_normed && blockIdx.x == 0 && threadIdx.x == 0)
      row_of<T, Aligned>(a.norm, 0, width).prefetch_to_l2();
    if (own_token(0) >= token_count || own_output() >= output_count) return;
    const u32 output = first_output + own_output(), column = matrix->out_column + output;
    out_at = address(a.out, own_token(0), column);
    if (a.residual.data) residual_at = address(a.residual, own_token(0), column);
    if (matrix->bias.data && expert >= 0) bias_at = &matrix->bias.at<char>(expert, output);
    if (bias_at) prefetch_to_l2(bias_at);
  }

  // Returns where a lane's load d of a batch starts. Two such loads of a quad cover a cache line.
  __device__ __forceinline__ static int column(int start, int d) {
    return start + ((d / 2 * Warps + warp()) * 8 + d % 2 * 4 + lane_in_quad()) * pack;
  }

  __device__ __forceinline__ void load_weights(int start) {
    unrolled<Depth>([&](int d) {
      unrolled<RowGroups>([&](int r) {
        loaded[d][r] = weights[r].template load<true>(column(start, d));
      });
    });
  }

  __device__ __forceinline__ void load_addends() {
    if (bias_at) bias = load_global((const T*)bias_at);
    unrolled<results>([&](int i) {
      if (residual_at && (i == 0 || own_token(i) < token_count))
        residuals[i] = load_global((const T*)(residual_at + i * token_step * a.residual.stride[0]));
    });
  }

  // The whole block calls this, after `load_weights(0)`. Each warp's sums are in shared memory
  // after the next barrier.
  __device__ __forceinline__ void multiply() {
    const Row norm = row_of<T, Aligned>(a.norm, 0, is_normed ? width : 0);
    float sums[RowGroups][(TokenGroups + 1) / 2][4] = {}, squares[4] = {};
    for (int start = 0;; load_weights(start)) {
      Pack<T> h[Depth][TokenGroups + 1] = {}, factors[Depth];
      if (is_normed) unrolled<Depth>([&](int d) { factors[d] = norm.load(column(start, d)); });
      unrolled<Depth>([&](int d) {
        unrolled<TokenGroups>([&](int t) { h[d][t] = x[t].load(column(start, d)); });
      });
      if (is_normed) {
        unrolled<Depth>([&](int d) {
          mma(squares, h[d][0], {}, h[d][0]);
          h[d][0] = weighted(h[d][0], factors[d], a.adds_one);
        });
      }
      unrolled<Depth>([&](int d) {
        unrolled<RowGroups>([&](int r) {
          unrolled<(TokenGroups + 1) / 2>([&](int t) {
            mma(sums[r][t], h[d][2 * t], h[d][2 * t + 1], loaded[d][r]);
          });
        });
      });
      if ((start += batch) >= width) break;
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

  // Adds up the warps' sums for the thread's result i, and stores it.
  __device__ __forceinline__ void finish(int i) const {
    const WarpSums& found = shared<WarpSums>();
    const auto total = [&](auto of_warp) {
      float halves[2] = {of_warp(0), of_warp(1)};
      unrolled<Warps - 2>([&](int w) { halves[w % 2] += of_warp(w + 2); });
      return halves[0] + halves[1];
    };
    const auto product = [&](int row) {
      return total([&](int w) { return found.products[w][own_token(i)][row]; });
    };
    float y = product(own_output()), scale = 1;
    if (is_normed && width) {
      const float squares = total([&](int w) { return found.squares[w][own_token(i)]; });
      scale = rsqrtf(squares * a.inverse_width + a.eps);
    }
    y = y * scale + to_float(bias);
    if (is_gated) y *= activate(a.activation, product(rows / 2 + own_output()) * scale);
    store_float(*(T*)(out_at + i * token_step * a.out.stride[0]), y + to_float(residuals[i]));
  }
};

template <class T, bool Aligned, int RowGroups, int TokenGroups, int Depth, int Warps, int Blocks>
__global__ void __launch_bounds__(32 * Warps, Blocks) linear(const GRID_CONSTANT LinearArgs a) {
  using Block = LinearBlock<T, Aligned, RowGroups, TokenGroups, Depth, Warps>;
  let_next_kernel_start();
  Block block(a);
  if (a.experts.data) await_earlier_kernels(), block.choose_expert();
  block.locate_weights();
  if (a.reads_early) block.load_weights(0);
  block.locate_tokens();
  await_earlier_kernels();

  if (!a.reads_early) block.load_weights(0);
  if (Block::results == 1) block.load_addends();  // More would take too many registers.
  block.multiply();
  if (Block::results > 1) block.load_addends();
  __syncthreads();
  unrolled<Block::results>([&](int i) {
    if (block.out_at && (i == 0 || block.own_token(i) < block.token_count)) block.finish(i);
  });
}
