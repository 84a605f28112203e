// What the scoring kernels are given: logits, a mask, a temperature and some ids for each row.
// The logits may be a shard of the vocabulary.
#pragma once
#include "core/reduce.cuh"
#include "core/softmax.cuh"
#include "row/row.cuh"

struct ScoredRows {
  RowShape shape;
  Array logits;
  int first, size;         // the id of column 0, and how many columns are in the vocabulary
  int vocab_size, blocks;  // `blocks` is the number of blocks per row
  Array bitmask;           // over the whole vocabulary
  int mask_words;
  float temperature, scale;  // as in Filters; used unless `temperatures` is given
  Array temperatures, tokens;
  int count;  // the number of ids in each row
};

// A Bitmask for a row that starts at any id.
struct OffsetMask : Bitmask {
  int offset;

  template <int Chunks>
  __device__ __forceinline__ EditBits fetch(u32 first) const {
    const u32 shift = offset % CHUNK, from = first + offset - shift;
    const u32 banned = Bitmask::fetch<Chunks>(from).banned;
    if (!shift) return {banned, {}};
    const u32 next = Bitmask::fetch<Chunks>(from + CHUNK).banned;
    const u32 low = (0xff >> shift) * 0x01010101;
    return {(banned >> shift & low) | (next << (CHUNK - shift) & ~low), {}};
  }
};

template <class T>
using ScoredRow = Row<T, OffsetMask>;

// Returns a row of logits with its mask, starting at column `skip`.
template <class T>
__device__ __forceinline__ ScoredRow<T> scored_row(const ScoredRows& rows, RowIndex index,
                                                   int skip = 0) {
  const Bitmask mask = row_mask(rows.bitmask, rows.mask_words, index);
  return {
      .logits = {&rows.logits.at<char>(index, skip), rows.logits.step, max(rows.size - skip, 0)},
      .edits = {mask, rows.first + skip},
      .edited = mask.count >= 0};
}

struct Temperature {
  float value, scale;  // the scale is 0 if the value is not valid
};

__device__ __forceinline__ Temperature row_temperature(const ScoredRows& rows, RowIndex index) {
  if (!rows.temperatures.data) return {rows.temperature, rows.scale};
  const double given = rows.temperatures.real(index);
  if (!(given >= FLOAT_MIN_NORMAL && given < double(INF))) return {.value = 1, .scale = 0};
  const float value = fminf(given, MAX_TEMPERATURE);
  return {value, ieee_div(LOG2_E, value)};
}

// Returns a row's nth id, as -1 if it is negative and as `vocab_size` if it is past the vocabulary.
__device__ __forceinline__ int row_token(const ScoredRows& rows, RowIndex index, int n) {
  const i64 token = rows.tokens.integer(index, n);
  if (token < 0 && rows.tokens.kind == 'i') return -1;
  return min(u64(token), u64(rows.vocab_size));
}

// Says whether a row is padding, which means that it has ids and all are negative. The whole warp
// calls this.
__device__ __forceinline__ bool is_padding(const ScoredRows& rows, RowIndex index) {
#pragma unroll 1
  for (int first = 0; first < rows.count; first += 32)
    if (__ballot_sync(~0u, row_token(rows, index, min(first + lane(), rows.count - 1)) >= 0))
      return false;
  return rows.count;
}

// The three numbers from which a row's results and gradient follow.
struct RowSoftmax {
  float best, log_total, entropy;  // the last two are NaN for a row with an error status
};

constexpr float LN_2 = 0.6931471806f;

__device__ __forceinline__ float logprob_of(float x, RowSoftmax softmax, Temperature temperature) {
  return LogSoftmax{
      .best = softmax.best, .temperature = temperature.value, .log_total = softmax.log_total}
      .of(x);
}

// Where a row's scores go. An array that was not asked for has no data.
struct ScoreArrays {
  Array logprobs, status, ranks, entropy, top_tokens, top_logprobs;
  Array softmax;  // three floats a row, for the gradient
  int top_count;

  __device__ void set_row(RowIndex row, int code, RowSoftmax found) const {
    if (status.data) status.at<int>(row) = code;
    if (entropy.data) entropy.at<float>(row) = found.entropy;
    if (softmax.data) softmax.at<RowSoftmax>(row) = found;
  }

  // Writes a row's top tokens, given its best `listed` keys, which may be fewer than `top_count`.
  // `first` is added to their ids, and `to_output` turns a logit into the value to write. The whole
  // block calls this.
  template <class F>
  __device__ void set_top(RowIndex row, const Key* keys, int listed, int first, F to_output) const {
    const int n = threadIdx.x;
    if (n >= top_count) return;
    top_tokens.set_integer(row, n, n < listed ? first + i64(id_of(keys[n])) : -1);
    top_logprobs.at<float>(row, n) = to_output(n < listed ? value_of(keys[n]) : -INF);
  }
};

// Writes the results of a row that has an error status or is padding. The whole block calls this.
__device__ __noinline__ void write_blanks(const ScoredRows& rows, const ScoreArrays& out,
                                          RowIndex index, int status) {
  const float blank = status ? NOT_A_NUMBER : 0;
  if (threadIdx.x == 0)
    out.set_row(index, status, {.best = 0, .log_total = blank, .entropy = blank});
  out.set_top(index, nullptr, 0, 0, [&](float x) { return x + blank; });
  for (u32 n = threadIdx.x; n < rows.count; n += blockDim.x) {
    if (out.logprobs.data)
      out.logprobs.at<float>(index, n) = row_token(rows, index, n) < 0 ? 0 : blank;
    if (out.ranks.data) out.ranks.at<int>(index, n) = 0;
  }
}
