// A Decoder's state. A request's parameters live here and not in the launch, so that a captured
// step serves requests that start later.
#pragma once
#include "rules/dry.cuh"
#include "rules/rules.cuh"
#include "rules/stop_strings.cuh"
#include "rules/thinking.cuh"
#include "sampling/filters.cuh"

struct Request {
  u64 seed;
  Rules rules;
  Filters filters;
  Thinking thinking;
  int logprobs;
  int stop_count;  // the number of ids in the slot's stop sequences
  int window;      // the penalties see this many of the last ids; FOREVER is all
  bool has_strings, has_grammar, has_dry;
  // These follow from the fields above, and save a step the time to work them out.
  bool has_matchers;  // whether it has stop sequences, stop strings, thinking or a grammar
  bool is_guided;     // whether it has a thinking budget or a grammar
  bool follows_history;  // whether it has a window, DRY, or bans that depend on the history
  bool peaks_are_upper_bounds;  // see SampleJob
};

// The logprobs that are recorded for each generated token.
struct LogprobArrays {
  float* logprobs;
  int* top_tokens;  // `top_count` ids for each token
  float* top_logprobs;
};

// Says for which tokens the bitmaps of a slot with a grammar were made.
struct LoadedMasks {
  int generated;  // the length of the output then, or -1 if there are none
  int count;      // how many positions have one
  u32 ticket;
  int is_guess;  // whether the host only guessed the drafts
};

struct MaskPosition {
  int draft;  // the token before this position
  int status;
};

// What decoder/grammar.cuh keeps for each slot. The pointers are null without token bytes.
struct GrammarStore {
  LoadedMasks* loaded;
  MaskPosition* positions;
  u64* receipts;
  int position_count;

  __device__ MaskPosition* positions_of(i64 slot) const {
    return positions + slot * position_count;
  }
};

struct DecoderState {
  // Only some requests use these. The rest are kept together, since each line of a kernel's
  // arguments that it reads is a cache miss.
  int* stop_sequences;  // Phrases, for each slot
  int* thinking_markers;
  Automaton* automata;  // null if the Decoder has no token bytes
  TokenBytes text;
  GrammarStore grammars;
  DryStore dry;
  int* prompt_lengths;
  // Every step uses these.
  RuleStore store;
  Request* requests;
  i64* tokens;
  i64* history;
  LogprobArrays records;
  int* lengths;
  i64* last_tokens;
  bool* running;
  int* finish;
  int* status;
  int batch_size, vocab_size, max_length, top_count, pad_id;

  __device__ int* stops_of(i64 slot) const { return stop_sequences + slot * MAX_PHRASE_IDS; }
  __device__ int* markers_of(i64 slot) const { return thinking_markers + slot * THINKING_IDS; }
  __device__ Dry dry_of(i64 slot) const {
    return {.words = reinterpret_cast<u32*>(dry.addresses[slot]),
            .bitmap_words = dry.bitmap_words,
            .table_words = dry.table_words,
            .vocab_size = u32(vocab_size)};
  }
};
