// Stop strings, matched a byte at a time by one warp (Shift-And: Baeza-Yates and Gonnet, 1992).
//
// The strings are concatenated, and each of their bytes has one of the warp's 1,024 bits of state.
// That bit is set while the output ends with the byte's string, up to and including that byte.
#pragma once
#include "core/reduce.cuh"

// The vocabulary's text. The bytes of id i run from `starts[i]` to `starts[i + 1]`.
struct TokenBytes {
  const int* starts;  // [V + 1]
  const u8* bytes;
};

// A request's stop strings and their state, with one word of each array for each lane. The method
// `automaton` in cupydecode/_decoder/text.py writes it.
struct Automaton {
  u32 planes[8][32];          // plane n holds bit n of each byte
  u32 firsts[32], lasts[32];  // the bytes that begin and end a string
  u32 state[32];
};
static_assert(32 * 32 == MAX_STOP_BYTES);

struct StringMatch {
  u32 state;
  bool completed;  // whether a stop string ended within the token
};

// Advances a lane's `state` over the bytes of a token. The whole warp calls this.
__device__ __forceinline__ StringMatch match_token(const Automaton& automaton, u32 state,
                                                   TokenBytes text, int token) {
  u32 planes[8], completed = 0;
#pragma unroll
  for (int n = 0; n < 8; ++n) planes[n] = automaton.planes[n][lane()];
  const u32 firsts = automaton.firsts[lane()], lasts = automaton.lasts[lane()];
#pragma unroll 1
  for (int i = text.starts[token], end = text.starts[token + 1]; i < end; ++i) {
    const u32 byte = text.bytes[i];
    state = state << 1 | __shfl_up_sync(~0u, state, 1) >> 31 | firsts;
#pragma unroll
    for (int n = 0; n < 8; ++n) state &= byte >> n & 1 ? planes[n] : ~planes[n];
    completed |= state & lasts;
  }
  return {state, __ballot_sync(~0u, completed) != 0};
}
