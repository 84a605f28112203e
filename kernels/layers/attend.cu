// Attention of a few new tokens over a cache, which reads each key and value once.
//
// A block takes up to 8 queries that share a key head. Its warps take tiles of 16 positions in turn,
// each with an online softmax of its own, and the block then merges their parts. If there are too
// few blocks to fill the GPU, several share the tiles, and `merge_splits` merges those.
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
  i64 window;
  int tokens, key_heads, group;  // `group` heads share a key head
  int room, key_features, value_features;
  int query_tiles, splits;
  float scale, softcap;  // a soft cap of 0 is none; `scale` is already divided by any other
};

constexpr int QUERIES = 8, POSITIONS = 16, ALL_QUERIES = -1;

// The positions from `begin` up to `end`.
struct PositionRange {
  int begin, end;
};

// A block's work. Heads are padded with zeros to `Features`.
template <class T, bool Aligned, int Features, int Warps>
struct AttendBlock {
  static constexpr int pack = Pack<T>::size;
  static constexpr int key_packs = Features / (4 * pack), value_packs = Features / (8 * pack);

  struct AttendShared {
    alignas(16) Pack<T> queries[key_packs][32];  // by lane
    float parts[Warps][QUERIES][2 + Features];
  };

  const AttendArgs& a;
  u32 split, key_head, row;
  int first_query, query_count;  // among the key head's queries, which go by token and then by head
  u32 first_token, last_token;
  const char *keys, *values;  // the key head's

  __device__ __forceinline__ AttendBlock(const AttendArgs& a) : a(a) {
    u32 rest = blockIdx.x;
    first_query = rest % a.query_tiles * QUERIES, rest /= a.query_tiles;
    split = rest % a.splits, rest /= a.splits;
    key_head = rest % a.key_heads, row = rest / a.key_heads;
    query_count = min(a.group * a.tokens - first_query, QUERIES);
    first_token = query(0).middle, last_token = query(QUERIES).middle;
    keys = opaque(a.keys.data + a.keys.offset(RowIndex(0, key_head, row)));
    values = opaque(a.values.data + a.values.offset(RowIndex(0, key_head, row)));
  }

  // Returns the head, token and batch row of the block's query i, or of its last if there are fewer.
  __device__ __forceinline__ RowIndex query(int i) const {
    const u32 index = first_query + min(i, query_count - 1);
    return RowIndex(key_head * a.group + index % a.group, index / a.group, row);
  }

  // Returns the positions that a token may see. Any `length` gives a range inside the cache.
  __device__ __forceinline__ PositionRange visible(i64 length, u32 token) const {
    const i64 end = max(min(length, 1ll << 40), -(1ll << 32)) + token + 1;
    const auto inside = [&](i64 position) { return int(max(min(position, i64(a.room)), 0ll)); };
    return {inside(end - a.window), inside(end)};
  }

  __device__ __forceinline__ int first_tile() const { return (split * Warps + warp()) * POSITIONS; }
  __device__ __forceinline__ int tile_stride() const { return a.splits * Warps * POSITIONS; }

  // One lane asks the L2 cache for a tile's keys and another for its values, if they are contiguous.
  __device__ __forceinline__ void prefetch_tile(int start, int end) const {
    if (!Aligned || lane() >= 2 || start >= end) return;
    const int bytes = (lane() ? a.value_features : a.key_features) * sizeof(T);
    if ((lane() ? a.values.stride[0] : a.keys.stride[0]) == bytes)
      prefetch_bytes_to_l2((lane() ? values : keys) + i64(start) * bytes,
                           min(end - start, POSITIONS) * bytes);
  }

  // The whole block calls this, and it ends with a barrier. It puts the queries in shared memory,
  // where `mine` is that of the lane's quad, and returns the row's length.
  __device__ __forceinline__ i64 load_queries_and_length(const PackedRow<T, Aligned>& mine) const {
    constexpr int count = (key_packs + Warps - 1) / Warps;
    const auto index = [&](int i) { return i * Warps + warp(); };
    Pack<T> packs[count];
    unrolled<count>([&](int i) { packs[i] = mine.load((4 * index(i) + lane_in_quad()) * pack); });
    const i64 length = a.lengths.data ? a.lengths.integer(row) : a.room;
    unrolled<count>([&](int i) {
      if (index(i) < key_packs) shared<AttendShared>().queries[index(i)][lane()] = packs[i];
    });
    __syncthreads();
    return length;
  }

  // With no features, the row loads as zeros and is not read.
  __device__ __forceinline__ PackedRow<T, Aligned> cache_row(const char* head, const Array& cache,
                                                             u32 position, int features) const {
    return {(char*)head + position * cache.stride[0], cache.step, features};
  }

  // Adds a tile's values to `sums`, under the weights of the lane's four positions.
  __device__ __forceinline__ static void add_values(float (&sums)[Features / 16][4],
                                                    const Pack<T> (&v)[4][value_packs],
                                                    const float (&weights)[4]) {
    const Pack<T> b = Pack<T>::of([&](int i) { return weights[i % 4]; });
    unrolled<Features / 16>([&](int j) {  // features 2j and 2j + 1 of the lane's packs
      const int p = 2 * j / pack, w = 2 * j % pack / Pack<T>::per_word;
      const auto word = [&](int position, int next = 0) { return v[position][p].words[w + next]; };
      if constexpr (sizeof(T) == 4) {
        mma<T>(sums[j], {word(0), word(0, 1), word(1), word(1, 1)}, {b.words[0], b.words[1]});
        mma<T>(sums[j], {word(2), word(2, 1), word(3), word(3, 1)}, {b.words[2], b.words[3]});
      } else {
        const auto lows = [&](int i) { return __byte_perm(word(i), word(i + 1), 0x5410); };
        const auto highs = [&](int i) { return __byte_perm(word(i), word(i + 1), 0x7632); };
        mma<T>(sums[j], {lows(0), highs(0), lows(2), highs(2)}, {b.words[0], b.words[1]});
      }
    });
  }

  // The whole warp calls this. It goes through its tiles, writes its part of each query to shared
  // memory, and returns whether those are finite.
  //
  // A NaN in a hidden position's value would spoil the sums, although its weight is 0. So the caller
  // can then ask again for `only` one query at a time, which reads no value that is hidden from it.
  __device__ __forceinline__ bool scan_tiles(i64 length, RowIndex mine, int only) const {
    const char *bias = a.bias.data + a.bias.offset(mine), *mask = a.mask.data + a.mask.offset(row);
    const PositionRange seen = visible(length, mine.middle);
    const int begin = visible(length, first_token).begin, end = visible(length, last_token).end;
    float sums[Features / 16][4] = {}, peak = LOWEST_SCORE, total = 0;

    for (int start = begin + first_tile(); start < end; start += tile_stride()) {
      const auto position = [&](int i) { return start + i / 2 * 8 + 2 * lane_in_quad() + i % 2; };
      Pack<T> k[2][key_packs], v[4][value_packs];
      unrolled<2>([&](int half) {
        const int at = start + 8 * half + quad();
        const auto key = cache_row(keys, a.keys, at, at < end ? a.key_features : 0);
        unrolled<key_packs>([&](int p) {
          k[half][p] = key.template load<true>((4 * p + lane_in_quad()) * pack);
        });
      });
      const auto load_values = [&] {
        unrolled<4>([&](int i) {
          const int at = position(i);
          const auto value = cache_row(values, a.values, at, at < end ? a.value_features : 0);
          unrolled<value_packs>([&](int p) {
            v[i][p] = value.template load<true>((8 * p + quad()) * pack);
          });
        });
      };
      constexpr bool has_room_for_both = Features * sizeof(T) <= TUNE_BOTH;
      if (has_room_for_both) load_values();
      prefetch_tile(start + TUNE_AHEAD * tile_stride(), end);

      u32 flags[4], bias_bits[4] = {};
      unrolled<4>([&](int i) {
        flags[i] = position(i) >= seen.begin && position(i) < seen.end;
        if (flags[i] && a.bias.data)
          bias_bits[i] = load_float_bits(a.bias, bias + u32(position(i)) * a.bias.step);
        if (flags[i] && a.mask.data)
          flags[i] = load_global((const u8*)mask + u32(position(i)) * a.mask.step);
      });

      float dots[2][4] = {};
      unrolled<key_packs>([&](int p) {
        const int from = only == ALL_QUERIES ? lane() : 4 * only + lane_in_quad();
        const Pack<T> q = shared<AttendShared>().queries[p][from];
        unrolled<2>([&](int half) { mma(dots[half], q, {}, k[half][p]); });
      });
      if (!has_room_for_both) load_values();

      float scores[4], weights[4], top = peak;
      bool is_seen[4];
      unrolled<4>([&](int i) {
        const float dot = dots[i / 2][i % 2] * a.scale;
        const float addend = float_from_bits(a.bias, bias_bits[i]);
        scores[i] = (a.softcap ? a.softcap * tanhf(dot) : dot) + addend;
        is_seen[i] = flags[i] && !(addend < LOWEST_SCORE);
        if (is_seen[i]) top = fmaxf(top, scores[i]);
      });
      top = quad_max(top);
      const float fade = softmax_weight(peak, top);
      peak = top, total *= fade;
      unrolled<4>([&](int i) {
        total += weights[i] = is_seen[i] ? softmax_weight(scores[i], top) : 0;
        if (only != ALL_QUERIES && !is_seen[i]) unrolled<value_packs>([&](int p) { v[i][p] = {}; });
      });
      // In `sums`, lane t of each quad has queries 2t and 2t + 1.
      unrolled<2>([&](int e) {
        const float its_fade = __shfl_sync(~0u, fade, 4 * (2 * lane_in_quad() + e));
        unrolled<Features / 16>([&](int j) { sums[j][e] *= its_fade, sums[j][2 + e] *= its_fade; });
      });
      add_values(sums, v, weights);
    }

    auto& parts = shared<AttendShared>().parts[warp()];
    const auto is_asked = [&](int query) { return only == ALL_QUERIES || only == query; };
    total = quad_sum(total);
    if (is_asked(quad()) && lane_in_quad() == 0) parts[quad()][0] = peak, parts[quad()][1] = total;
    float zero_if_finite = 0;
    unrolled<Features / 16>([&](int j) {
      const int feature = (2 * j / pack * 8 + quad()) * pack + 2 * j % pack;
      unrolled<4>([&](int i) {
        const int query = 2 * lane_in_quad() + i % 2;
        if (is_asked(query)) parts[query][2 + feature + i / 2] = sums[j][i];
        zero_if_finite = fmaf(sums[j][i], 0, zero_if_finite);
      });
    });
    return !__ballot_sync(~0u, zero_if_finite != 0);
  }

  // The whole block calls this, after a barrier.
  __device__ __forceinline__ void merge_warps() const {
    for (int i = threadIdx.x; i < query_count * Features; i += 32 * Warps) {
      const int feature = i % Features;
      if (feature >= a.value_features) continue;
      PartialSoftmax whole;
      unrolled<Warps>([&](int w) {
        whole.add(shared<AttendShared>().parts[w][i / Features], feature);
      });
      const RowIndex at = query(i / Features);
      if (a.parts) {
        const i64 index = (i64(row) * a.tokens + at.middle) * a.key_heads * a.group + at.inner;
        float* part = a.parts + (index * a.splits + split) * (2 + a.value_features);
        if (feature == 0) part[0] = whole.peak, part[1] = whole.total;
        part[2 + feature] = whole.sum;
      } else {
        if (a.sinks.data) whole.add_sink(a.sinks, at.inner);
        store_float(a.out.at<T>(at, feature), whole.result());
      }
    }
  }
};

template <class T, bool Aligned, int Features, int Warps, int Blocks>
__global__ void __launch_bounds__(32 * Warps, Blocks) attend(const GRID_CONSTANT AttendArgs a) {
  let_next_kernel_start();
  const AttendBlock<T, Aligned, Features, Warps> block(a);
  for (int i = 0; i < TUNE_AHEAD; ++i)
    block.prefetch_tile(block.first_tile() + i * block.tile_stride(), a.room);
  RowIndex mine = block.query(quad());
  auto query = row_of<T, Aligned>(a.query, mine, a.key_features);
  query.data = (char*)opaque(query.data);
  await_earlier_kernels();

  const i64 length = block.load_queries_and_length(query);
  for (int only = ALL_QUERIES; only < block.query_count; mine = block.query(++only))
    if (block.scan_tiles(length, mine, only) && only == ALL_QUERIES) break;
  __syncthreads();
  block.merge_warps();
}
