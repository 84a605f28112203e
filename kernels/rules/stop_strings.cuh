// Stop strings, matched a byte at a time by one warp (Shift-And: Baeza-Yates and Gonnet, 1992).
//
// The strings lie end to end, with one bit of the warp's 1,024 for each of their bytes. That bit of
// the state is set while the output ends with the string up to that byte.
#pragma once
#include "core/reduce.cuh"

// Where each id's bytes are.
struct TokenBytes {
  const int* starts;  // [V + 1]
  const u8* bytes;
};

// A word for each lane. `Stops.automaton` in cupydecode/_decoder/text.py writes it.
struct Automaton {
  u32 planes[8][32];  // bit n of each byte
  u32 firsts[32], lasts[32];  // the bytes that begin and end a string
  u32 state[32];
};
static_assert(32 * 32 == MAX_STOP_BYTES);

struct StringMatch {
  u32 state;
  bool completed;  // a string, in the token
};

// Moves a lane's `state` past a token. A warp calls as one.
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
