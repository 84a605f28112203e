// Attention of a few new tokens over a cache, which reads each key and value once.
//
// A block takes up to 8 queries that share a key head. Its warps take tiles of 16 positions in
// turn, each with an online softmax of its own, and the block then merges their parts. If there are
// too few blocks to fill the GPU, several share the tiles, and `merge_splits` merges those.
//
// A tile is two products on the tensor cores. Queries times keys leaves a query's scores in its
// quad, four in each lane. That is how the next product, values^T times weights^T, takes them.
#include "layers/mma.cuh"
#include "layers/partial_softmax.cuh"

struct AttendArgs {
  Array query, out;    // rows are (head, token, batch row)
  Array keys, values;  // rows are (position, key head, batch row)
  Array bias;          // rows are (head, token, batch row); this and the next three may be null
  Array lengths, mask, sinks;
  float* parts;  // if there are splits, this is written in place of `out`, for `merge_splits`
  i64 window;    // 0 is none; at most 2^62
  int tokens, key_heads, group;  // `group` heads share a key head
  int room, key_features, value_features;
  int query_tiles, splits, part_size;
  float scale, softcap;  // a soft cap of 0 is none; `scale` is already divided by any other
};

static_assert(ATTEND_QUERIES == 8 && ATTEND_TILE == 16, "the products have these shapes");

// A block's work. Heads are padded with zeros to `Features`.
template <class T, bool Aligned, int Features, int Warps>
struct AttendBlock {
  using Row = PackedRow<T, Aligned>;
  static constexpr int pack = Pack<T>::size;
  static constexpr int key_packs = Features / (4 * pack), value_packs = Features / (8 * pack);

  struct WarpParts {
    alignas(16) float of[Warps][ATTEND_QUERIES][PART_HEADER + Features];
  };

  // The query that a lane's quad works on.
  struct Query {
    Row features;
    const char* bias;
    int token;
  };

  // A warp's online softmax. Quad g has the peak and the total of query g. In `sums`, lane t of
  // quad g has queries 2t and 2t + 1, for the features that quad g loads.
  struct WarpSoftmax {
    float peak = LOWEST_SCORE, total = 0, sums[Features / 16][4] = {};
  };

  const AttendArgs& a;
  u32 split, key_head, row;
  int first_query, query_count;  // among the key head's queries, by token and then by head
  int first_token, last_token;
  const char *keys, *values;  // the key head's
  int begin, end;  // token 0 sees the positions between these, and token j sees j further

  __device__ __forceinline__ AttendBlock(const AttendArgs& a) : a(a) {
    u32 rest = blockIdx.x;
    first_query = rest % a.query_tiles * ATTEND_QUERIES, rest /= a.query_tiles;
    split = rest % a.splits, rest /= a.splits;
    key_head = rest % a.key_heads, row = rest / a.key_heads;
    query_count = min(a.group * a.tokens - first_query, ATTEND_QUERIES);
    first_token = index_of(0).middle, last_token = index_of(ATTEND_QUERIES).middle;
    keys = opaque(a.keys.data + a.keys.offset(RowIndex(0, key_head, row)));
    values = opaque(a.values.data + a.values.offset(RowIndex(0, key_head, row)));
  }

  // Returns the head, token and batch row of the block's query i, or of its last if there are
  // fewer.
  __device__ __forceinline__ RowIndex index_of(int i) const {
    const u32 index = first_query + min(i, query_count - 1);
    return RowIndex(key_head * a.group + index % a.group, index / a.group, row);
  }

  __device__ __forceinline__ Query locate_query(int i) const {
    const RowIndex at = index_of(i);
    return {{(char*)opaque(a.query.data + a.query.offset(at)), a.query.step, a.key_features},
            opaque(a.bias.data + a.bias.offset(at)), int(at.middle)};
  }

  // Returns where a query's result goes from this feature on, or where its part starts.
  __device__ __forceinline__ const char* locate_result(int i, int feature) const {
    const RowIndex at = index_of(i);
    if (!a.parts) return opaque(a.out.data + a.out.offset(at) + feature * a.out.step);
    const i64 index = (i64(row) * a.tokens + at.middle) * a.key_heads * a.group + at.inner;
    return opaque((char*)(a.parts + (index * a.splits + split) * a.part_size));
  }

  __device__ __forceinline__ int first_tile() const {
    return (split * Warps + warp()) * ATTEND_TILE;
  }
  __device__ __forceinline__ int tile_stride() const { return a.splits * Warps * ATTEND_TILE; }

  // The whole warp calls this. It asks the L2 cache for its first two tiles, if they are
  // contiguous.
  __device__ __forceinline__ void prefetch_tiles() const {
    const int start = first_tile() + lane() / 2 * tile_stride(), is_value = lane() % 2;
    const int bytes = (is_value ? a.value_features : a.key_features) * sizeof(T);
    const bool is_dense = (is_value ? a.values.stride[0] : a.keys.stride[0]) == bytes;
    if (Aligned && lane() < 4 && start < a.room && is_dense)
      prefetch_bytes_to_l2((is_value ? values : keys) + i64(start) * bytes,
                           min(a.room - start, ATTEND_TILE) * bytes);
  }

  // Both ends are clamped to just outside the cache, so no length can overflow an int.
  __device__ __forceinline__ void read_length() {
    const i64 least = -1 - a.tokens;
    const i64 length = a.lengths.data ? max(a.lengths.integer(row), least) : a.room;
    const auto clamped = [&](i64 x) { return int(max(min(x, a.room - 1ll), least)); };
    begin = a.window ? clamped(length - a.window) + 1 : -a.tokens;
    end = clamped(length) + 1;
  }

  // Returns the position of the lane's score i in a tile.
  __device__ __forceinline__ static int position(int start, int i) {
    return start + i / 2 * 8 + 2 * lane_in_quad() + i % 2;
  }

  // The whole warp calls this. It takes the lane's four scores of a tile, which are -inf if they
  // are not seen, and its packs of those positions' values.
  __device__ __forceinline__ static void add_tile(WarpSoftmax& softmax, const float (&scores)[4],
                                                  const Pack<T> (&v)[4][value_packs]) {
    const float top = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    const float peak = fmaxf(quad_max(top), softmax.peak);
    const float fade = softmax_weight(softmax.peak, peak);
    float weights[4];
    softmax.peak = peak, softmax.total *= fade;
    unrolled<4>([&](int i) { softmax.total += weights[i] = softmax_weight(scores[i], peak); });
    const float fades[2] = {__shfl_sync(~0u, fade, 8 * lane_in_quad()),
                            __shfl_sync(~0u, fade, 8 * lane_in_quad() + 4)};

    const Pack<T> b = Pack<T>::of([&](int i) { return weights[i % 4]; });
    unrolled<Features / 16>([&](int j) {  // features 2j and 2j + 1 of the lane's packs
      float(&sums)[4] = softmax.sums[j];
      unrolled<4>([&](int i) { sums[i] *= fades[i % 2]; });
      const int p = 2 * j / pack, w = 2 * j % pack / Pack<T>::per_word;
      const auto word = [&](int i, int next = 0) { return v[i][p].words[w + next]; };
      if constexpr (sizeof(T) == 4) {
        mma<T>(sums, {word(0), word(0, 1), word(1), word(1, 1)}, {b.words[0], b.words[1]});
        mma<T>(sums, {word(2), word(2, 1), word(3), word(3, 1)}, {b.words[2], b.words[3]});
      } else {
        const auto lows = [&](int i) { return __byte_perm(word(i), word(i + 1), 0x5410); };
        const auto highs = [&](int i) { return __byte_perm(word(i), word(i + 1), 0x7632); };
        mma<T>(sums, {lows(0), highs(0), lows(2), highs(2)}, {b.words[0], b.words[1]});
      }
    });
  }

  // The whole warp calls this, to go through its tiles. `Careful` is for a warp whose quads all
  // have the same query, and zeroes the values that it does not see.
  template <bool Careful>
  __device__ __forceinline__ WarpSoftmax scan(const Query& query,
                                              const Pack<T> (&q)[key_packs]) const {
    const int stop = min(end + last_token, a.room);
    const int seen_begin = begin + query.token, seen_end = min(end + query.token, a.room);
    WarpSoftmax softmax;
    for (int start = max(begin + first_token, 0) + first_tile(); start < stop;
         start += tile_stride()) {
      // A position past the last reads the last one again.
      const auto inside = [&](int i) { return u32(min(position(start, i), stop - 1)); };
      Pack<T> k[2][key_packs], v[4][value_packs];
      unrolled<2>([&](int half) {
        const u32 at = min(start + 8 * half + quad(), stop - 1);
        const Row key = {(char*)keys + at * a.keys.stride[0], a.keys.step, a.key_features};
        unrolled<key_packs>([&](int p) {
          k[half][p] = key.template load<true>((4 * p + lane_in_quad()) * pack);
        });
      });
      const auto load_values = [&] {
        unrolled<4>([&](int i) {
          const char* at = values + inside(i) * a.values.stride[0];
          const Row value = {(char*)at, a.values.step, a.value_features};
          unrolled<value_packs>([&](int p) {
            v[i][p] = value.template load<true>((8 * p + quad()) * pack);
          });
        });
      };
      constexpr bool has_registers_for_both = Features * sizeof(T) <= 256;
      if (has_registers_for_both) load_values();
      u32 bias[4] = {}, flags[4] = {1, 1, 1, 1};
      if (a.bias.data)
        unrolled<4>([&](int i) {
          bias[i] = load_float_bits(a.bias, query.bias + inside(i) * a.bias.step);
        });
      if (a.mask.data) unrolled<4>([&](int i) { flags[i] = a.mask.at<u8>(row, inside(i)); });

      float dots[2][4] = {}, scores[4];
      unrolled<key_packs>([&](int p) {
        unrolled<2>([&](int half) { mma(dots[half], q[p], {}, k[half][p]); });
      });
      if (!has_registers_for_both) load_values();
      unrolled<4>([&](int i) { scores[i] = dots[i / 2][i % 2] * a.scale; });
      if (a.softcap) unrolled<4>([&](int i) { scores[i] = a.softcap * tanhf(scores[i]); });
      unrolled<4>([&](int i) {
        const float addend = float_from_bits(a.bias, bias[i]);
        const bool is_seen = (position(start, i) >= seen_begin) & (position(start, i) < seen_end) &
                             (flags[i] != 0) & !(addend < LOWEST_SCORE);
        scores[i] = is_seen ? scores[i] + addend : __uint_as_float(0xff800000);
        if (Careful && !is_seen) unrolled<value_packs>([&](int p) { v[i][p] = {}; });
      });
      add_tile(softmax, scores, v);
    }
    return softmax;
  }

  __device__ __forceinline__ static void load_query(const Query& query, Pack<T> (&q)[key_packs]) {
    unrolled<key_packs>([&](int p) {
      q[p] = query.features.load((4 * p + lane_in_quad()) * pack);
    });
  }

  // The whole warp calls this. It writes the parts of the queries from `first` up to `stop`.
  __device__ __forceinline__ static void store_parts(const WarpSoftmax& softmax, int first,
                                                     int stop) {
    auto& parts = shared<WarpParts>().of[warp()];
    const float total = quad_sum(softmax.total);
    if (quad() >= first && quad() < stop && lane_in_quad() == 0)
      *(float2*)parts[quad()] = {softmax.peak, total};
    unrolled<2>([&](int e) {
      const int query = 2 * lane_in_quad() + e;
      if (query < first || query >= stop) return;
      unrolled<Features / 16>([&](int j) {
        const int feature = (2 * j / pack * 8 + quad()) * pack + 2 * j % pack;
        *(float2*)&parts[query][PART_HEADER + feature] = {softmax.sums[j][e],
                                                          softmax.sums[j][2 + e]};
      });
    });
  }

  // The whole warp calls this. A value that is not finite spoils the sums of every query, even
  // under a weight of 0. So the warp then goes through its tiles again, for one query at a time.
  __device__ __forceinline__ void attend_in_warp(const Query& mine) {
    Pack<T> q[key_packs];
    load_query(mine, q);
    read_length();
    const WarpSoftmax softmax = scan<false>(mine, q);
    store_parts(softmax, 0, query_count);
    float checks[2] = {};
    unrolled<Features / 8>([&](int i) { checks[i % 2] += softmax.sums[i / 2][i % 2 * 2]; });
    if (!__ballot_sync(~0u, (checks[0] + checks[1]) * 0 != 0)) return;
#pragma unroll 1
    for (int i = 0; i < query_count; ++i) {
      const Query query = locate_query(i);
      load_query(query, q);
      store_parts(scan<true>(query, q), i, i + 1);
    }
  }

  // Merges the warps' parts of four features of query i.
  __device__ __forceinline__ void finish(int i, int feature, const char* result) const {
    PartialSoftmax whole, parts[Warps];
    if (a.sinks.data && !a.parts) whole = PartialSoftmax::of_sink(a.sinks, index_of(i).inner);
    unrolled<Warps>([&](int w) {
      parts[w] = PartialSoftmax::load(shared<WarpParts>().of[w][i], feature);
    });
    whole.add(parts);
    if (a.parts) whole.store((float*)result, feature);
    else whole.store_result<T>(result, a.out.step, a.value_features - feature);
  }
};

template <class T, bool Aligned, int Features, int Warps, int Blocks>
__global__ void __launch_bounds__(32 * Warps, Blocks) attend(const GRID_CONSTANT AttendArgs a) {
  let_next_kernel_start();
  AttendBlock<T, Aligned, Features, Warps> block(a);
  block.prefetch_tiles();
  const auto mine = block.locate_query(quad());
  // At the end, a thread takes four features of query `i`.
  const int feature = 4 * threadIdx.x % Features, query_step = 4 * 32 * Warps / Features;
  int i = 4 * threadIdx.x / Features;
  const char* result = block.locate_result(i, feature);
  await_earlier_kernels();

  block.attend_in_warp(mine);
  __syncthreads();
  while (i < block.query_count && feature < a.value_features) {
    block.finish(i, feature, result);
    if ((i += query_step) < block.query_count) result = block.locate_result(i, feature);
  }
}
