// Blocks of thinking, as cupydecode/reference/thinking.py defines them. A block starts with an
// opener and ends with a closer, each a sequence of ids. Once an open block has used up its budget,
// the wrap-up and then the first closer are forced.
#pragma once
#include "rules/history.cuh"
#include "rules/stop_strings.cuh"

// These are indices into the history, or 0 for none.
struct ThinkingState {
  int opened_at;   // where the open block's opener ends
  int closing_at;  // where the forced wrap-up ends, and the closer starts
  int closed_at;   // where the last generated closer ends
};

struct Thinking {
  ThinkingState state;
  int budget;
  int opener_count;  // its length in ids, or 0 if the request ignores blocks
  int wrap_up_count, closers_count, first_closer_count;
  int opens_until;  // an opener that ends later is ordinary text
  int hides_stops;  // whether stops ignore what is inside a block
};

constexpr int THINKING_IDS = 2 * MAX_THINKING_IDS + MAX_WRAP_UP_IDS;  // a slot has this many

// Says whether the history's bytes end with part of a UTF-8 character.
__device__ __forceinline__ bool is_inside_character(const History& history, TokenBytes text,
                                                    u32 vocab_size) {
  int trailing = 0;
#pragma unroll 1
  for (int i = history.size() - 1; text.starts && i >= 0 && trailing < 3; --i) {
    const u32 token = history[i];
    if (token >= vocab_size || text.starts[token] == text.starts[token + 1]) break;
#pragma unroll 1
    for (int at = text.starts[token + 1] - 1; at >= text.starts[token]; --at, ++trailing)
      if (const u32 byte = text.bytes[at]; byte >> 6 != 2)
        return trailing < (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
  }
  return false;
}

// A request's Thinking, with the ids of its markers.
struct ThinkingRules {
  const Thinking& thinking;
  const int* ids;

  __device__ const int* opener() const { return ids; }
  __device__ Phrases closers() const { return {ids + MAX_THINKING_IDS}; }
  __device__ const int* wrap_up() const { return ids + 2 * MAX_THINKING_IDS; }

  // Returns the state for a history that has grown by one id since `state`.
  __device__ ThinkingState after(ThinkingState state, const History& history, TokenBytes text,
                                 u32 vocab_size) const {
    const int size = history.size();
    if (state.opened_at) {
#pragma unroll 1
      for (int i = 0; i < thinking.closers_count; ++i)
        if (const PhraseId id = closers().at(i);
            id.last() && id.before() <= i && history.ends_with(closers(), i + 1, id.before() + 1))
          return {.closed_at = size};
    } else if (size <= thinking.opens_until &&
               history.ends_with(opener(), thinking.opener_count, thinking.opener_count)) {
      state.opened_at = size;
    }
    const int over = size - state.opened_at - thinking.budget;
    if (!state.opened_at || state.closing_at || over < 0) return state;
    if (over >= MAX_CHARACTER_WAIT || !is_inside_character(history, text, vocab_size))
      state.closing_at = size + (begun(history) ? 0 : thinking.wrap_up_count);
    return state;
  }

  // Returns the token that the budget forces next, or -1.
  __device__ int forced(const ThinkingState& state, const History& history) const {
    if (!state.closing_at) return -1;
    const int left = state.closing_at - history.size();
    return left > 0 ? wrap_up()[max(thinking.wrap_up_count - left, 0)] : closers()[begun(history)];
  }

  // Returns how many of the first closer's ids, short of all, the history ends with.
  __device__ int begun(const History& history) const {
    int count = max(thinking.first_closer_count - 1, 0);
#pragma unroll 1
    while (!history.ends_with(closers(), count, count)) --count;
    return count;
  }
};
