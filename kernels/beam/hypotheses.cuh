// Merging beams into a request's pool of finished ones. Entries never move: `order` ranks them.
#pragma once
#include "beam/state.cuh"

// How many of the descending `levels` are `level` or more.
__device__ __forceinline__ int count_from(const u32* levels, int count, u64 level) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (levels[middle] >= level) low = middle + 1;
    else count = middle;
  }
  return low;
}

// Where the pool's entries and some new beams, each best first, stand among both. On equal scores
// the pool's come first. Fill in `held` and `fresh`, and pass a barrier, before asking.
struct Merge {
  u32 held[MAX_BEAM_WIDTH], fresh[MAX_BEAM_WIDTH];  // levels of scores

  __device__ int rank_held(int i, int fresh_count) const {
    return i + count_from(fresh, fresh_count, held[i] + 1ull);
  }
  __device__ int rank_fresh(int i, int held_count) const {
    return i + count_from(held, held_count, fresh[i]);
  }
};

// A request's part of the pool.
struct Hypotheses {
  const BeamState& s;
  int slot;

  __device__ int count() const { return s.pool.num_beams[slot]; }
  __device__ int* order() const { return s.order + slot * s.width; }
  __device__ i64 index(int entry) const { return i64(slot) * 2 * s.width + entry; }
  __device__ float score(int entry) const { return s.pool.normed_scores[index(entry)]; }

  // Stores each lane's beam in its `entry`, unless that is negative. A warp calls as one.
  // An entry is only ever replaced by a longer one, so its padding stays right.
  __device__ void store(int entry, const Beam& beam, int length, float score) const {
    const Pool& pool = s.pool;
    if (entry >= 0) {
      pool.sequence_lengths_tgt[index(entry)] = length;
      pool.cum_log_probs[index(entry)] = beam.cum_logprob, pool.normed_scores[index(entry)] = score;
    }
    for (u32 lanes = __ballot_sync(~0u, entry >= 0); lanes; lanes &= lanes - 1) {
      const int owner = __ffs(lanes) - 1;
      const i64 to = index(__shfl_sync(~0u, entry, owner)) * s.max_new;
      const Beam other{__shfl_sync(~0u, beam.parent, owner), __shfl_sync(~0u, beam.token, owner), 0,
                       __shfl_sync(~0u, beam.logprob, owner), 0};
      spell(s, slot, other, length, pool.output_ids_tgt + to, pool.log_probs + to, lane(), 32);
    }
  }

  // Adds the beams of the threads that `join`, which are in rank order, and keeps the best K.
  // The whole block calls it.
  __device__ __forceinline__ void add(bool join, const Beam& beam, int length, float score) const {
    Merge& merge = shared<Merge>();
    const int held = count(), i = threadIdx.x, width = s.width;
    const Prefix joining = block_prefix(join);
    const int fresh = joining.total, n = joining.before;
    const int old_entry = i < held ? order()[i] : -1;
    // A new beam takes a free entry or else that of the worst one, which it pushes out.
    const int new_entry = !join ? -1 : held + n < width ? held + n : order()[width - 1 - n];
    if (i < held) merge.held[i] = level_of(this->score(old_entry));
    if (join) merge.fresh[n] = level_of(score);
    __syncthreads();

    const int total = min(held + fresh, width);
    const auto place = [&](int entry, int rank, u32 level) {
      if (rank < width) order()[rank] = entry;
      if (rank == total - 1) s.pool.min_normed_scores[slot] = value_at(level);
      return rank < width ? entry : -1;
    };
    if (i < held) place(old_entry, merge.rank_held(i, fresh), merge.held[i]);
    store(join ? place(new_entry, merge.rank_fresh(n, held), merge.fresh[n]) : -1, beam, length,
          score);
    if (i == 0) s.pool.num_beams[slot] = total;
    __syncthreads();
  }
};
