// Number types, and `Array`, which is how a kernel sees a caller's array of any strides and any
// integer width.
#pragma once
#include "core/intrinsics.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// The logit types have NumPy's names, so that a dtype's name can be used as a template argument.
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
using float32 = float;
using float64 = double;

__device__ __forceinline__ float to_float(float16 x) { return half_to_float(x.bits); }
__device__ __forceinline__ float to_float(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ __forceinline__ float to_float(float x) { return x; }
__device__ __forceinline__ float to_float(double x) { return ieee_to_float(x); }

// A row's position on up to three axes, innermost first. A plain row number converts to it.
struct RowIndex {
  i64 inner;
  u32 middle, outer;
  RowIndex() = default;
  __device__ RowIndex(i64 inner, u32 middle = 0, u32 outer = 0)
      : inner(inner), middle(middle), outer(outer) {}
};

// The sizes of the two inner axes of a RowIndex. The outermost axis that a batch has is given an
// unlimited size.
struct RowShape {
  i64 inner, middle;
};

// Splits a flat row number into its position on each axis.
__device__ __forceinline__ RowIndex row_index_of(const RowShape& shape, u32 row) {
  if (row < shape.inner) return RowIndex(row);
  const u32 rest = row / u32(shape.inner);
  return RowIndex(row % u32(shape.inner), rest % u32(shape.middle), rest / u32(shape.middle));
}

// Gives each row a number that is linear in its position, such as its random stream.
struct Numbering {
  u32 first, inner, middle, outer;  // row 0's number, and the step along each axis

  __device__ u32 of(RowIndex row) const {
    return first + u32(row.inner) * inner + row.middle * middle + row.outer * outer;
  }
};

// A caller's array, as rows of elements. A 1-D array has one element in each row. `data` is null if
// the array was not given. `pack_array` in cupydecode/_runtime/structs.py writes this struct.
struct Array {
  char* data;
  i64 stride[3];  // bytes between rows, on each axis of a RowIndex
  i64 step;       // bytes between the elements of a row
  int itemsize;
  int kind;       // NumPy's `dtype.kind`, or 'B' for bfloat16

  __device__ i64 offset(RowIndex row) const {
    return row.inner * stride[0] + row.middle * stride[1] + row.outer * stride[2];
  }

  template <class T>
  __device__ T& at(RowIndex row, i64 column = 0) const {
    return *reinterpret_cast<T*>(data + offset(row) + column * step);
  }

  // Reads an element of an integer or bool array. A uint64 wraps around.
  __device__ i64 integer(RowIndex row, i64 column = 0) const {
    const char* p = &at<char>(row, column);
    if (itemsize == 8) return *(const i64*)p;
    if (itemsize == 4) return kind == 'i' ? i64(*(const int*)p) : i64(*(const u32*)p);
    if (itemsize == 2) return kind == 'i' ? i64(*(const short*)p) : i64(*(const u16*)p);
    return kind == 'i' ? i64(*(const signed char*)p) : i64(*(const u8*)p);
  }

  // Reads an element of a float or integer array.
  __device__ double real(RowIndex row, i64 column = 0) const {
    const char* p = &at<char>(row, column);
    if (kind == 'B') return ieee_to_double(to_float(*(const bfloat16*)p));
    if (kind != 'f') return double(integer(row, column));
    if (itemsize == 8) return *(const double*)p;
    return ieee_to_double(itemsize == 4 ? *(const float*)p : to_float(*(const float16*)p));
  }

  // Stores to an integer or bool array, keeping the low bits.
  __device__ void set_integer(RowIndex row, i64 column, i64 value) const {
    char* p = &at<char>(row, column);
    if (itemsize == 8) *(i64*)p = value;
    else if (itemsize == 4) *(u32*)p = u32(value);
    else if (itemsize == 2) *(u16*)p = u16(value);
    else *(u8*)p = u8(value);
  }
};
