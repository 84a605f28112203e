// Puts each new search in its slot, with one live beam that is empty. There is one block for each.
#include "beam/state.cuh"
#include "rules/request_header.cuh"

// A BeamSearch request's header. `own_lists_offset` is the offset of its own list, the length
// penalty's divisors.
struct BeamHeader {
  RequestHeader common;
  i64 own_lists_offset;
  int early_stopping, normalize;
};

struct BeamStartArgs {
  BeamState state;
  Upload upload;
};

// Erases as much of the slot's pool as the previous search wrote. The whole block calls this.
__device__ __forceinline__ void clear_pool(const BeamState& s, i64 slot) {
  const Pool& pool = s.pool;
  const i64 first = slot * 2 * s.width, end = first + 2 * s.width;
  for (i64 entry = first + warp(); entry < end; entry += warps())
#pragma unroll 1
    for (int i = lane(); i < pool.sequence_lengths_tgt[entry]; i += 32) {
      pool.output_ids_tgt[entry * s.max_new + i] = s.pad_id;
      pool.log_probs[entry * s.max_new + i] = 0;
    }
  __syncthreads();
  for (i64 entry = first + threadIdx.x; entry < end; entry += blockDim.x)
    pool.sequence_lengths_tgt[entry] = 0, pool.cum_log_probs[entry] = pool.normed_scores[entry] = 0;
  if (threadIdx.x == 0)
    pool.min_normed_scores[slot] = 0, pool.num_beams[slot] = 0, pool.is_done[slot] = false;
}

__global__ void beam_start(const GRID_CONSTANT BeamStartArgs args) {
  await_earlier_kernels();
  const BeamState& s = args.state;
  const auto& header = reinterpret_cast<const BeamHeader*>(args.upload.headers)[blockIdx.x];
  const i64 slot = header.common.slot;
  clear_pool(s, slot);
  ListReader lists{args.upload.lists + header.own_lists_offset};
  lists.next().copy_to(s.length_divisors + slot * s.max_new);
  const Rules rules = load_rules(s.store, args.upload, header.common);
  if (threadIdx.x) return;
  s.searches[slot] = {.rules = rules,
                      .early_stopping = header.early_stopping,
                      .normalize = header.normalize,
                      .length = 0,
                      .live = 1};
  s.beams[slot * s.width] = {};
  s.lengths[slot] = 0, s.finish[slot] = FINISH_RUNNING, s.status[slot] = STATUS_OK;
}
