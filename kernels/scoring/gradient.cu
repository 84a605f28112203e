// The gradient of `score` with respect to the logits, in one read and one write. Let p be the
// softmax, H the entropy, g the incoming gradients (weights) of the logprobs and h that of the
// entropy. Then the gradient is
//
//   (g at each id  -  p * (sum(g) + h * (log p + H))) / temperature
//
// A block writes the second term over a piece of a row, and then rewrites the columns of the ids.
#include "scoring/rows.cuh"

struct GradientArgs {
  ScoredRows rows;
  Array softmax, weights, entropy_weights;  // the last two are optional
  Array gradient;  // contiguous along a row
  i64 columns;  // the width of `gradient`, which may exceed the vocabulary
  i64 piece;  // columns per block
  int pieces;  // blocks per row
};

// The second term of the gradient, which every token has.
struct DenseGradient {
  Weights weights;
  float best_exponent;  // log2 p of the best token
  float constant, per_exponent;

  __device__ __forceinline__ float at(float x) const {
    // fminf drops the NaN that an infinite best gives, and fmaxf avoids 0 * inf.
    const float exponent = fminf(weights.exponent(x, best_exponent), best_exponent);
    return fast_exp2(exponent) * fmaf(fmaxf(exponent, -256), per_exponent, constant);
  }
};

__device__ __forceinline__ float id_weight(const GradientArgs& args, RowIndex index, int n) {
  return row_token(args.rows, index, n) < 0 ? 0 : args.weights.at<float>(index, n);
}

// Fills in `dense`. Returns false if the row's gradient is zero whatever its logits are. The whole
// warp calls this.
__device__ __forceinline__ bool find_dense_gradient(const GradientArgs& args, RowIndex index,
                                                    Temperature temperature, DenseGradient& dense) {
  const RowSoftmax softmax = args.softmax.at<RowSoftmax>(index);
  const float h = args.entropy_weights.data ? args.entropy_weights.at<float>(index) : 0;
  float sum = 0;
  bool weighted = h != 0;
#pragma unroll 1
  for (u32 n = lane(); args.weights.data && n < args.rows.count; n += 32) {
    const float weight = id_weight(args, index, n);
    sum += weight, weighted |= weight != 0;
  }
  // The entropy of a row with an error status is NaN, which makes all of its gradient NaN.
  dense = {.weights = {.best = softmax.best, .scale = temperature.scale},
           .best_exponent = -softmax.log_total * LOG2_E,
           .constant = -fmaf(h, softmax.entropy, warp_sum(sum)) / temperature.value,
           .per_exponent = -h * LN_2 / temperature.value};
  return __ballot_sync(~0u, weighted) && !is_padding(args.rows, index);
}

template <class T>
__device__ __forceinline__ u32 round_two(float low, float high) {
  return round_to_pair<WordFormat<T>::neg_inf == WordFormat<bfloat16>::neg_inf>(low, high);
}

template <class T>
__device__ __forceinline__ void store(T* to, float x) {
  if constexpr (sizeof(T) == 2) to->bits = round_two<T>(x, 0);
  else *to = x;
}

// Stores a chunk to an address that is a multiple of 16.
template <class T>
__device__ __forceinline__ void store_chunk(T* to, const float (&x)[CHUNK]) {
  if constexpr (sizeof(T) == 2) {
    *(uint4*)to = {round_two<T>(x[0], x[1]), round_two<T>(x[2], x[3]), round_two<T>(x[4], x[5]),
                   round_two<T>(x[6], x[7])};
  } else if constexpr (sizeof(T) == 4) {
    ((float4*)to)[0] = {x[0], x[1], x[2], x[3]}, ((float4*)to)[1] = {x[4], x[5], x[6], x[7]};
  } else {
    for (int n = 0; n < CHUNK; ++n) to[n] = x[n];
  }
}

// Writes the whole chunks from `begin` to `end`. Ids from `row.logits.size` on are not read.
template <class T>
__device__ __forceinline__ void write_chunks(const ScoredRow<T>& row, DenseGradient dense, T* out,
                                             i64 begin, i64 end) {
  using Slab = typename ScoredRow<T>::Slab;
#pragma unroll 1
  for (i64 first = begin + warp() * SLAB + lane() * CHUNK; first < end; first += warps() * SLAB) {
    Slab slab;
    if (first < row.logits.size)
      row.read_slab(first, [](const Slab&) {}, [&](const Slab& x) { slab = x; }, [](float, u32) {});
    else
      for (u32& word : slab.words) word = WordFormat<T>::neg_inf;
#pragma unroll
    for (int chunk = 0; chunk < LANE_CHUNKS; ++chunk) {
      float x[CHUNK];
#pragma unroll
      for (int n = 0; n < CHUNK; ++n) x[n] = dense.at(slab[chunk * CHUNK + n]);
      if (chunk * CHUNK_STRIDE < end - first) store_chunk(out + first + chunk * CHUNK_STRIDE, x);
    }
  }
}

// Calls `visit(its column, n)`, on some thread, for each of the row's ids whose column is from
// `begin` to `end`.
template <class F>
__device__ __forceinline__ void for_each_id(const ScoredRows& rows, RowIndex index, int begin,
                                            int end, F visit) {
#pragma unroll 1
  for (u32 n = threadIdx.x; n < rows.count; n += blockDim.x)
    if (const int id = row_token(rows, index, n) - rows.first; id >= begin && id < end)
      visit(id, n);
}

constexpr int WINDOW = 2048;

// Rewrites those columns from `begin` to `end` that the row's ids name. An id may occur several
// times, so its weights are summed in shared memory, for WINDOW columns at a time. The whole block
// calls this.
template <class T>
__device__ __forceinline__ void write_ids(const GradientArgs& args, RowIndex index,
                                          DenseGradient dense, float temperature, T* out, int begin,
                                          int end) {
  struct WeightSums { float at[WINDOW]; };
  WeightSums& sums = shared<WeightSums>();
  const ScoredRow<T> row = scored_row<T>(args.rows, index);
  const auto write = [&](int id, float weight) {
    if (row.template fetch<1>(id - id % CHUNK).banned >> id % CHUNK & 1) return;
    store(out + id, dense.at(row.logits.at(id)) + weight / temperature);
  };
  __syncthreads();
  const ScoredRows& rows = args.rows;
  const auto weight = [&](int n) { return args.weights.at<float>(index, n); };
  if (rows.count == 1)
    return for_each_id(rows, index, begin, end, [&](int id, int n) { write(id, weight(n)); });
  for (const int last = end; begin < last; begin = end) {
    end = min(begin + WINDOW, last);
    const auto sum = [&](int id) { return &sums.at[id - begin]; };
    bool any = false;
    for_each_id(rows, index, begin, end,
                [&](int id, int) { atomicExch(sum(id), 0.f), any = true; });
    if (!__syncthreads_or(any)) continue;
    for_each_id(rows, index, begin, end, [&](int id, int n) { atomicAdd(sum(id), weight(n)); });
    __syncthreads();
    for_each_id(rows, index, begin, end, [&](int id, int) { write(id, *sum(id)); });
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(256) score_gradient(const GRID_CONSTANT GradientArgs args) {
  await_earlier_kernels();
  const u32 block = gridDim.x - 1 - blockIdx.x;  // the last rows may still be in the L2 cache
  const RowIndex index = row_index_of(args.rows.shape, block / args.pieces);
  const int piece = block % args.pieces;
  const Temperature temperature = row_temperature(args.rows, index);
  DenseGradient dense;
  const bool needed = find_dense_gradient(args, index, temperature, dense);
  if (!needed) dense = {.weights = {.best = 0, .scale = 1}};

  // Chunks are counted from the first column whose address is a multiple of 16, so that rows of any
  // width move 16 bytes at a time. The first and last piece take the leftover columns at each end.
  T* out = &args.gradient.at<T>(index);
  const int head = min(i64(-u64(out) % 16 / sizeof(T)), args.columns);
  const i64 body = (args.columns - head) / CHUNK * CHUNK;
  const i64 begin = min(i64(piece) * args.piece, body), end = min(begin + args.piece, body);
  const i64 low = piece ? head + begin : 0;
  const i64 high = piece + 1 < args.pieces ? head + end : args.columns;
  ScoredRow<T> row = scored_row<T>(args.rows, index, head);
  if (!needed) row.logits.size = 0;
  write_chunks(row, dense, out + head, begin, end);
  const i64 id = threadIdx.x + (threadIdx.x < head ? 0 : body);
  if (id >= low && id < high && warp() == 0) {
    const bool read = needed && id < args.rows.size;
    store(out + id, dense.at(read ? scored_row<T>(args.rows, index).at(id) : -INF));
  }
  if (const i64 size = args.rows.size; needed && args.weights.data)
    write_ids(args, index, dense, temperature.value, out, min(low, size), min(high, size));
}
