// A Decoder's state. A request's parameters live here and not in the launch, so that a captured
// step serves requests that start later. The tail of a slot's list holds its stop sequences.
#pragma once
#include "rules/rules.cuh"
#include "sampling/sampler.cuh"

struct Request {
  Rules rules;
  u64 seed;
  Filters filters;
  int logprobs;
};

struct DecoderState {
  RuleStore store;
  Request* requests;
  i64* tokens;
  float* logprobs;
  int* lengths;
  i64* last_tokens;
  bool* running;
  int* finish;
  int* status;
  int* top_tokens;
  float* top_logprobs;
  int batch_size, vocab_size, max_length, top_count, pad_id;
};

// Writes the bans for the token after `history`, if there are any. The whole block calls it.
__device__ __forceinline__ void prepare_bans(const RuledRow& ruled, const History<i64>& history) {
  if (!ruled.has_bans(history.output_length)) return;
  ruled.reset_allowed(true);  // its barrier also completes the history
  ruled.write_bans(history);
}
