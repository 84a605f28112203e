// A BeamSearch's state. cupydecode/reference/beam_search.py has the rules of a step.
//
// A step is two launches. `beam_scan` reads each live beam's row once, and stores the best score in
// each share and tile. `beam_select` chooses a request's next beams from those. No log-softmax is
// ever written to memory.
#pragma once
#include "core/reduce.cuh"
#include "beam/pool.cuh"
#include "rules/rules.cuh"

struct BeamRequest {
  Rules rules;
  int early_stopping, normalize;
  int length, live;  // the number of tokens generated, and of live beams
};

// A beam extends its parent, a beam of the previous step, by one token. `node` is its trie node.
struct Beam {
  int parent, token, node;
  float logprob, cum_logprob;
};

// How a beam's present row of logits becomes logprobs. `beam_scan` computes it.
struct Normaliser {
  float best, log_total;  // of the log-softmax before the edits; both are 0 if there is none
  float offset;           // what the log-softmax after the edits adds
  int forced;             // the one token that is allowed, or -1
};

// A trie of the allowed sequences. Its nodes are in breadth-first order, with siblings sorted by
// token. Both pointers are null if there is no trie.
struct Trie {
  const int* tokens;
  const int* first_child;
};

// The best score in each share and tile, as ordered bits.
struct Peaks {
  u32* shares;  // [B, K, tiles, 32]
  u32* tiles;   // [B, K, tiles]
};

struct BeamState {
  RuleStore store;
  Pool pool;
  Trie trie;
  BeamRequest* searches;  // [B]
  int* finish;
  int* status;
  int* lengths;             // [B]: as BeamRequest::length
  float* length_divisors;  // [B, L]: length ** length_penalty for each length from 1
  int* order;               // [B, K]: the pool's entries, best first
  Beam* beams;              // [B, K]
  Normaliser* normalisers;  // [B, K]
  // Each beam's whole history, as [B, 2, K, L], since n-gram bans and the pool would otherwise have
  // to follow parents back one token at a time. Even and odd lengths use alternate buffers, so that
  // a beam can copy its parent's history.
  int* tokens;
  float* logprobs;
  // The second leave out end ids, and are written if `has_many_ends`.
  Peaks peaks, unfinished_peaks;
  u32* share_list;  // room for a list of all shares, which `Candidates::list_shares` fills
  int width, vocab_size, max_new, pad_id;
};

// Says whether end ids could take so many of the best places that the unfinished candidates need
// peaks of their own.
__device__ __forceinline__ bool has_many_ends(const BeamState& s, const Rules& rules) {
  return !s.trie.tokens && rules.end_count > 1 && rules.end_count * s.width > 256;
}

__device__ __forceinline__ bool is_leaf(const Trie& trie, int node) {
  return trie.first_child[node] == trie.first_child[node + 1];
}

// Returns the child of `node` that has this token. If there is none, it returns some other node.
__device__ __forceinline__ int child_of(const Trie& trie, int node, int token) {
  int low = trie.first_child[node], high = trie.first_child[node + 1] - 1;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (trie.tokens[middle] < token) low = middle + 1;
    else high = middle;
  }
  return min(low, high);
}

// Returns the offset in `tokens` and `logprobs` of a beam's history of the given length.
__device__ __forceinline__ i64 history_offset(const BeamState& s, i64 slot, int beam, int length) {
  return ((slot * 2 + length % 2) * s.width + beam) * s.max_new;
}

// Writes a beam's `length` tokens and their logprobs. The threads share the work: this one takes
// positions `first`, `first + stride` and so on.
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

// Applies the length penalty to a sum of logprobs.
__device__ __forceinline__ float score_of(const BeamState& s, i64 slot, float cum_logprob,
                                          int length) {
  return ieee_div(cum_logprob, s.length_divisors[slot * s.max_new + length - 1]);
}

// Says whether a step extends the search. The second test can fail alone only while another stream
// is starting a request in the slot.
__device__ __forceinline__ bool is_running(const BeamState& s, int slot, const BeamRequest& search) {
  return (s.finish[slot] == FINISH_RUNNING) & (search.length < search.rules.max_new);
}
