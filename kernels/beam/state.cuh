// A BeamSearch's state. cupydecode/reference/beam_search.py has the rules of a step.
//
// A step is two launches. `beam_scan` reads each live beam's row once and leaves the best score in
// each share and tile; `beam_select` picks a request's next beams from those. No log-softmax is
// written.
#pragma once
#include "core/reduce.cuh"
#include "beam/pool.cuh"
#include "rules/rules.cuh"

struct Search {
  Rules rules;
  int patience, normalize;
  int length, live;  // tokens generated, and live beams
};

// A beam is its parent, of the step before, and one more token.
struct Beam {
  int parent, token, node;
  float logprob, cum_logprob;
};

// How a beam's present row becomes logprobs. beam_scan finds it.
struct Normaliser {
  float best, log_total;  // for the log-softmax before the edits; 0 and 0 for none
  float offset;           // what the one after them adds
  int forced;             // the one token that is allowed, or -1
};

// Nodes in breadth-first order, with siblings by token. Both pointers are null without a trie.
struct Trie {
  const int* tokens;
  const int* first_child;
};

// Levels of the best scores.
struct Peaks {
  u32* shares;  // [B, K, tiles, 32]
  u32* tiles;   // [B, K, tiles]
};

struct BeamState {
  RuleStore store;
  Pool pool;
  Trie trie;
  Search* searches;  // [B]
  int* finish;
  int* status;
  int* lengths;      // [B]: as Search::length
  float* divisors;   // [B, L]: length ** length_penalty for each length from 1
  int* order;  // [B, K]: the pool's entries, best first
  Beam* beams;  // [B, K]
  Normaliser* normalisers;  // [B, K]
  // [B, 2, K, L]. Whole histories, since n-grams and the pool would otherwise walk back a token
  // at a time. Those of even and odd lengths take turns, so a beam can copy its parent's.
  int* tokens;
  float* logprobs;
  Peaks peaks, unfinished_peaks;  // the second are there if `has_many_ends`
  u32* picked;                    // room for a list of all shares
  int width, vocab_size, max_new, pad_id;
};

// Whether end ids could hide so many unfinished candidates that those need peaks of their own.
__device__ __forceinline__ bool has_many_ends(const BeamState& s, const Rules& rules) {
  return !s.trie.tokens && rules.end_count > 1 && rules.end_count * s.width > 256;
}

__device__ __forceinline__ bool is_leaf(const Trie& trie, int node) {
  return trie.first_child[node] == trie.first_child[node + 1];
}

// Some node, if there is no such child.
__device__ __forceinline__ int child_of(const Trie& trie, int node, int token) {
  int low = trie.first_child[node], high = trie.first_child[node + 1] - 1;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (trie.tokens[middle] < token) low = middle + 1;
    else high = middle;
  }
  return min(low, high);
}

// Where a beam's history of this length starts.
__device__ __forceinline__ i64 history_offset(const BeamState& s, i64 slot, int beam, int length) {
  return ((slot * 2 + length % 2) * s.width + beam) * s.max_new;
}

// Writes out the `length` tokens of a beam. Threads `first`, `first + stride`... share the work.
__device__ __forceinline__ void write_history(const BeamState& s, int slot, const Beam& beam,
                                              int length, int* tokens, float* logprobs, int first,
                                              int stride) {
  for (int i = first; i < length; i += stride) {
    const i64 from = history_offset(s, slot, beam.parent, length - 1) + i;
    const int token = i < length - 1 ? s.tokens[from] : beam.token;
    const float logprob = i < length - 1 ? s.logprobs[from] : beam.logprob;
    tokens[i] = token, logprobs[i] = logprob;
  }
}

__device__ __forceinline__ float score_of(const BeamState& s, i64 slot, float cum_logprob,
                                          int length) {
  return ieee_div(cum_logprob, s.divisors[slot * s.max_new + length - 1]);
}

// Whether a step extends the search. Only a start on another stream can fail the second test.
__device__ __forceinline__ bool is_running(const BeamState& s, int slot, const Search& search) {
  return (s.finish[slot] == FINISH_RUNNING) & (search.length < search.rules.max_new);
}
