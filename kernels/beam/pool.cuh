// The arrays of BeamHypotheses, the pool of finished beams, for B requests of K beams and length L.
#pragma once
#include "core/array.cuh"

struct Pool {
  int* output_ids_tgt;        // [B, 2K, L]
  int* sequence_lengths_tgt;  // [B, 2K]
  float* cum_log_probs;       // [B, 2K]
  float* normed_scores;       // [B, 2K]
  float* log_probs;           // [B, 2K, L]
  float* min_normed_scores;   // [B]
  int* num_beams;             // [B]
  bool* is_done;              // [B]
};
