// A beam's row of logits, read as the scores of its candidates.
#pragma once
#include "beam/state.cuh"

struct BeamStepArgs {
  BeamState state;
  Array logits, bitmask, tokens, parents;
  int mask_words;   // negative if there is no mask
  int blocks;       // blocks per row, in beam_scan
  bool logits_per_beam;  // whether each beam has a row of logits; if not, a request's beams share one
};

// The Edits (row/row.cuh) that turn a logit into a candidate's score, which is the sum of its
// beam's logprobs and its own.
struct ScoreEdits {
  PenaltyEdits penalties;
  float best, log_total, offset, cum_logprob;

  template <int Chunks>
  __device__ __forceinline__ EditBits fetch(u32 first) const {
    return penalties.fetch<Chunks>(first);
  }

  __device__ float logprob(float x) const {
    return ieee_add(x == best ? 0 : ieee_add(x, -best), -log_total);
  }

  __device__ float sum_with(float edited) const {
    return ieee_add(cum_logprob, ieee_add(edited, offset));
  }

  __device__ float unmarked_value(float x) const { return sum_with(logprob(x)); }
  __device__ bool may_raise_logits() const { return penalties.may_raise_logits(); }

  __device__ float marked_value(float x, u32 mark, int id) const {
    return sum_with(penalties.marked_value(logprob(x), mark, id));
  }
};

template <class T>
__device__ __forceinline__ Logits<T> beam_logits(const BeamStepArgs& args, int slot, int row) {
  return {&args.logits.at<char>(args.logits_per_beam ? row : slot), args.logits.step,
          args.state.vocab_size};
}

// When a token is forced, the row reads as this value for every id.
__device__ const double ZERO_LOGIT = 0;

// Returns a beam's row, edited so that its values are the scores of the beam's candidates.
template <class T>
__device__ __forceinline__ Row<T, ScoreEdits> beam_row(const BeamStepArgs& args,
                                                       const BeamRequest& search, int slot, int row,
                                                       Normaliser normaliser, float cum_logprob) {
  const Rules rules = search.rules;
  const RowRules row_rules{.rules = rules, .store = args.state.store, .slot = slot, .row = row};
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, args.logits_per_beam ? row : slot);
  const u32* bans =
      args.state.trie.tokens ? row_rules.allowed().words : row_rules.bans(search.length);
  ScoreEdits scores{.penalties = row_rules.penalties(mask, bans),
                    .best = normaliser.best,
                    .log_total = normaliser.log_total,
                    .offset = normaliser.offset,
                    .cum_logprob = cum_logprob};
  if (normaliser.forced < 0)
    return {.logits = beam_logits<T>(args, slot, row),
            .edits = scores,
            .edited = scores.penalties.active()};
  scores.penalties = {.mask = {.words = nullptr, .step = 0, .count = -1},
                      .allowed = row_rules.allowed().words};
  return {.logits = {(const char*)&ZERO_LOGIT, 0, args.state.vocab_size},
          .edits = scores,
          .edited = true};
}
