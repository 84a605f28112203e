// A beam's row of logits, read as the scores of its candidates.
#pragma once
#include "beams.cuh"

struct BeamStepArgs {
  BeamState state;
  Array logits, bitmask, tokens, parents;
  int mask_words;  // negative if there is no mask
  int blocks;      // a row, in beam_scan
  bool row_a_beam;  // otherwise a request's beams share one
};

// The Edits (row.cuh) that turn a logit into a sum of logprobs.
struct Scores {
  Penalties penalties;
  float best, log_total, cum_logprob;

  using Fetched = Penalties::Fetched;
  __device__ Fetched fetch(u32 id) const { return penalties.fetch(id); }

  __device__ float log_softmax(float x) const { return ieee_add(x == best ? 0 : ieee_add(x, -best), -log_total); }

  template <int N>
  __device__ __forceinline__ void apply(Fetched fetched, u32 id, float* x) const {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = log_softmax(x[i]);
    penalties.apply<N>(fetched, id, x);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = ieee_add(cum_logprob, x[i]);
  }
};

template <class T>
__device__ __forceinline__ Logits<T> beam_logits(const BeamStepArgs& args, int slot, int row) {
  return {&args.logits.at<char>(args.row_a_beam ? row : slot), args.logits.step, args.state.vocab_size};
}

template <class T>
__device__ __forceinline__ Row<T, Scores> beam_row(const BeamStepArgs& args, const Search& search,
                                                   int slot, int row, const Beam& beam) {
  const RuledRow ruled{search.rules, args.state.store, slot, row};
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, args.row_a_beam ? row : slot);
  const bool bans = args.state.trie.tokens || ruled.has_bans(search.length);
  return {beam_logits<T>(args, slot, row),
          {ruled.penalties(mask, bans), beam.best, beam.log_total, beam.cum_logprob}, true};
}
