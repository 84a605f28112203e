// Merging beams into a request's pool of finished hypotheses. Entries never move, and `order` holds
// their ranking.
#pragma once
#include "beam/state.cuh"

// Returns how many of `ordered_scores`, which are in descending order, are `ordered` or more.
__device__ __forceinline__ int count_at_least(const u32* ordered_scores, int count, u64 ordered) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (ordered_scores[middle] >= ordered) low = middle + 1;
    else count = middle;
  }
  return low;
}

// Ranks the pool's entries and some incoming beams together. Each of the two lists is sorted best
// first, and on equal scores the pool's entries come first. Fill in both arrays and pass a barrier
// before calling the methods.
struct MergeRanks {
  u32 pooled[MAX_BEAM_WIDTH], incoming[MAX_BEAM_WIDTH];  // scores, as ordered bits

  __device__ int rank_pooled(int i, int incoming_count) const {
    return i + count_at_least(incoming, incoming_count, pooled[i] + 1ull);
  }
  __device__ int rank_incoming(int i, int pooled_count) const {
    return i + count_at_least(pooled, pooled_count, incoming[i]);
  }
};

// A request's part of the pool.
struct RequestPool {
  const BeamState& s;
  int slot;

  __device__ int count() const { return s.pool.num_beams[slot]; }
  __device__ int* order() const { return s.order + slot * s.width; }
  __device__ i64 index(int entry) const { return i64(slot) * 2 * s.width + entry; }
  __device__ float score(int entry) const { return s.pool.normed_scores[index(entry)]; }

  // Stores each lane's beam in its `entry`, unless that is negative. The whole warp calls this. An
  // entry is only ever replaced by a longer one, so its padding stays correct.
  __device__ void store(int entry, const Beam& beam, int length, float score) const {
    const Pool& pool = s.pool;
    if (entry >= 0) {
      pool.sequence_lengths_tgt[index(entry)] = length;
      pool.cum_log_probs[index(entry)] = beam.cum_logprob, pool.normed_scores[index(entry)] = score;
    }
    for (u32 lanes = __ballot_sync(~0u, entry >= 0); lanes; lanes &= lanes - 1) {
      const int owner = __ffs(lanes) - 1;
      const i64 to = index(__shfl_sync(~0u, entry, owner)) * s.max_new;
      const Beam other{.parent = __shfl_sync(~0u, beam.parent, owner),
                       .token = __shfl_sync(~0u, beam.token, owner),
                       .logprob = __shfl_sync(~0u, beam.logprob, owner)};
      write_history(s, slot, other, length, pool.output_ids_tgt + to, pool.log_probs + to, lane(),
                    32);
    }
  }

  // Adds the beam of each thread whose `join` is true, and keeps the best `width` entries. Those
  // threads' beams must be in rank order. The whole block calls this.
  __device__ __forceinline__ void add(bool join, const Beam& beam, int length, float score) const {
    MergeRanks& merge = shared<MergeRanks>();
    const int pooled = count(), i = threadIdx.x, width = s.width;
    const PrefixSum joining = block_prefix_sum(join);
    const int incoming = joining.total, n = joining.before;
    const int old_entry = i < pooled ? order()[i] : -1;
    // A new beam takes a free entry if there is one, and otherwise evicts the worst entry.
    const int new_entry = !join ? -1 : pooled + n < width ? pooled + n : order()[width - 1 - n];
    if (i < pooled) merge.pooled[i] = to_ordered(this->score(old_entry));
    if (join) merge.incoming[n] = to_ordered(score);
    __syncthreads();

    const int total = min(pooled + incoming, width);
    const auto place = [&](int entry, int rank, u32 ordered) {
      if (rank < width) order()[rank] = entry;
      if (rank == total - 1) s.pool.min_normed_scores[slot] = from_ordered(ordered);
      return rank < width ? entry : -1;
    };
    if (i < pooled) place(old_entry, merge.rank_pooled(i, incoming), merge.pooled[i]);
    store(join ? place(new_entry, merge.rank_incoming(n, pooled), merge.incoming[n]) : -1, beam,
          length, score);
    if (i == 0) s.pool.num_beams[slot] = total;
    __syncthreads();
  }
};
