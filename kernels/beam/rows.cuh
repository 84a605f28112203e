// A beam's row of logits, read as the scores of its candidates.
#pragma once
#include "beam/state.cuh"

struct BeamStepArgs {
  BeamState state;
  Array logits, bitmask, tokens, parents;
  int mask_words;  // negative if there is no mask
  int blocks;      // a row, in beam_scan
  bool row_a_beam;  // otherwise a request's beams share one
};

// The Edits (row/row.cuh) that turn a logit into a sum of logprobs.
struct Scores {
  Penalties penalties;
  float best, log_total, cum_logprob;

  template <int Chunks>
  __device__ __forceinline__ Edit fetch(u32 first) const { return penalties.fetch<Chunks>(first); }

  __device__ float logprob(float x) const {
    return ieee_add(x == best ? 0 : ieee_add(x, -best), -log_total);
  }

  __device__ float plain(float x) const { return ieee_add(cum_logprob, logprob(x)); }
  __device__ bool may_raise() const { return penalties.may_raise(); }

  __device__ float adjusted(float x, u32 mark, int id) const {
    return ieee_add(cum_logprob, penalties.adjusted(logprob(x), mark, id));
  }
};

template <class T>
__device__ __forceinline__ Logits<T> beam_logits(const BeamStepArgs& args, int slot, int row) {
  return {&args.logits.at<char>(args.row_a_beam ? row : slot), args.logits.step,
          args.state.vocab_size};
}

template <class T>
__device__ __forceinline__ Row<T, Scores> beam_row(const BeamStepArgs& args, const Search& search,
                                                   int slot, int row, const Beam& beam) {
  const RuledRow ruled{search.rules, args.state.store, slot, row};
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, args.row_a_beam ? row : slot);
  const bool bans = args.state.trie.tokens || ruled.has_bans(search.length);
  const Scores scores{ruled.penalties(mask, bans), beam.best, beam.log_total, beam.cum_logprob};
  return {beam_logits<T>(args, slot, row), scores, scores.penalties.active()};
}
