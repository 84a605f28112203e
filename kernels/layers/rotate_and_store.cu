// Normalises and rotates the heads of the queries and keys, and writes keys and values to the
// cache.
//
// A block takes one head of one token: a query's, a key's or a value's. A thread takes two
// features, which are the two that rotate into each other. So it can write a query in place.
#include "layers/pack.cuh"

// Where one kind of head is read and written.
struct HeadArrays {
  Array from;  // rows are (head, token, batch row)
  Array to;    // a cache, whose rows are (position, head, batch row); null for the queries
  Array norm;  // null for no norm
  int heads, features, rotated;  // `rotated` counts the first features, which rotate
};

struct RotateArgs {
  HeadArrays query, key, value;
  Array cos, sin;  // rows are (token, batch row)
  Array lengths;
  int tokens, room;
  float eps, norm_offset;
  bool ring;
};

__device__ __forceinline__ const char* address_of(const Array& array, RowIndex row, int column) {
  return opaque(array.data + array.offset(row) + column * array.step);
}

template <class T>
__global__ void rotate_and_store(const GRID_CONSTANT RotateArgs a) {
  let_next_kernel_start();
  const u32 all_heads = a.query.heads + a.key.heads + a.value.heads;
  const u32 token = blockIdx.x / all_heads % a.tokens, row = blockIdx.x / all_heads / a.tokens;
  int head = blockIdx.x % all_heads;
  const HeadArrays* kind = &a.query;
  while (head >= kind->heads) head -= kind++->heads;
  const bool is_cached = kind->to.data, is_normed = kind->norm.data;
  const Array& to = is_cached ? kind->to : kind->from;
  const int half = kind->rotated / 2, pair = threadIdx.x;
  const bool rotates = pair < half;

  // The addresses are worked out while the kernel ahead still runs.
  bool exists[2];
  const char *x_at[2], *norm_at[2], *cos_at[2], *sin_at[2], *to_at[2];
  unrolled<2>([&](int i) {
    const int feature = rotates ? pair + i * half : 2 * pair + i;
    exists[i] = feature < kind->features;
    x_at[i] = address_of(kind->from, RowIndex(head, token, row), feature);
    norm_at[i] = address_of(kind->norm, 0, feature);
    cos_at[i] = address_of(a.cos, RowIndex(token, row), feature);
    sin_at[i] = address_of(a.sin, RowIndex(token, row), feature);
    to_at[i] = is_cached ? address_of(to, RowIndex(0, head, row), feature) : x_at[i];
    if (is_normed && exists[i]) prefetch_to_l2(norm_at[i]);
  });
  await_earlier_kernels();

  T raw[2] = {}, norm[2] = {};
  u32 cos[2] = {}, sin[2] = {};
  unrolled<2>([&](int i) {
    if (exists[i]) raw[i] = load_global((const T*)x_at[i]);
    if (exists[i] && is_normed) norm[i] = load_global((const T*)norm_at[i]);
    if (rotates) cos[i] = load_float_bits(a.cos, cos_at[i]);
    if (rotates) sin[i] = load_float_bits(a.sin, sin_at[i]);
  });
  i64 position = is_cached ? u64(a.lengths.integer(row)) + token : 0;

  float x[2] = {to_float(raw[0]), to_float(raw[1])};
  if (is_normed) {
    const float squares = block_sum(x[0] * x[0] + x[1] * x[1]);
    const float scale = rsqrtf(__fdividef(squares, kind->features) + a.eps);
    unrolled<2>([&](int i) { x[i] *= scale * (to_float(norm[i]) + a.norm_offset); });
  }
  if (rotates) {
    const float turned[2] = {-x[1], x[0]};
    unrolled<2>([&](int i) {
      x[i] = x[i] * float_from_bits(a.cos, cos[i]) + turned[i] * float_from_bits(a.sin, sin[i]);
    });
  }

  if (a.ring && position >= a.room) position %= a.room;
  if (is_cached && u64(position) >= u64(a.room)) return;
  unrolled<2>([&](int i) {
    if (exists[i]) store_float(*(T*)(to_at[i] + position * to.stride[0]), x[i]);
  });
}
