// Loads the grammar masks that the host has made, with one block for each. A mask and the request's
// own bans become the bitmap of allowed ids for one position: the next token, or one after drafts.
#include "decoder/drafts.cuh"

// The job's drafts follow it in memory.
struct MaskJob {
  int slot, generated;
  int position;  // the number of drafts before the mask's token
  int is_last;   // whether the slot has no mask for a later position
};

// `masks` and `jobs` are in pinned host memory, which cupydecode/_decoder/masks.py fills.
struct LoadMasksArgs {
  DecoderState state;
  VerifyScratch scratch;
  const u32* masks;  // each has a bitmap, then 16 bytes whose first bit says if the text may end
  const int* jobs;
  int job_words;
  u32 ticket;
  bool is_guess;
};

// Copies a mask to `to`, and says whether it allows any id. The whole block calls this.
__device__ __forceinline__ bool copy_mask(const uint4* mask, const u32* permanent, uint4* to,
                                          int vectors) {
  u32 any = 0;
#pragma unroll 2
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
    uint4 v = mask[i];
    any |= v.x | v.y | v.z | v.w;
    if (permanent) {
      const uint4 kept = reinterpret_cast<const uint4*>(permanent)[i];
      v = {v.x & kept.x, v.y & kept.y, v.z & kept.z, v.w & kept.w};
    }
    to[i] = v;
  }
  return __syncthreads_or(any);
}

__global__ void __launch_bounds__(512) load_masks(const GRID_CONSTANT LoadMasksArgs args) {
  await_earlier_kernels();
  const DecoderState& s = args.state;
  const int* words = args.jobs + i64(blockIdx.x) * args.job_words;
  const MaskJob job = *reinterpret_cast<const MaskJob*>(words);
  const int vectors = s.store.padded_vocab / 128;
  const uint4* mask = reinterpret_cast<const uint4*>(args.masks) + i64(blockIdx.x) * (vectors + 1);
  const bool may_end = mask[vectors].x & 1;
  int* drafts = shared<PendingTokens>().tokens;
  if (threadIdx.x < job.position) drafts[threadIdx.x] = words[sizeof job / 4 + threadIdx.x];
  load_snapshot(s, job.slot);
  __syncthreads();

  RequestSnapshot snapshot = shared<RequestSnapshot>();
  if (snapshot.tokens_left() <= 0 || snapshot.generated != job.generated) {
    if (job.is_last && threadIdx.x == 0) write_receipt(s, job.slot, args.ticket, true, 0, 0);
    return;
  }
  Rules& rules = snapshot.request.rules;
  const RowRules row_rules = snapshot.row_rules(s);
  const TokenBitmap to = args.scratch.bans(row_rules, job.position);
  const u32* permanent = rules.has_permanent_bans ? row_rules.always_allowed().words : nullptr;
  const bool may_go_on = copy_mask(mask, permanent, reinterpret_cast<uint4*>(to.words), vectors);
  if (threadIdx.x < rules.end_count) {
    const int id = row_rules.end_ids()[threadIdx.x];
    if (may_end && (!permanent || row_rules.always_allowed().has(id))) to.allow(id);
    else to.ban(id);
  }
  __syncthreads();
  if (!may_go_on) rules.min_new = 0;  // so the end ids stay allowed
  row_rules.add_bans(history_with(s, job.position), to);

  if (threadIdx.x) return;
  const int ending =
      !may_end ? STATUS_GRAMMAR_FAILED : rules.end_count ? STATUS_OK : GRAMMAR_COMPLETE;
  s.grammars.positions_of(job.slot)[job.position] = {
      .draft = job.position ? drafts[job.position - 1] : -1,
      .status = may_go_on ? STATUS_OK : ending};
  if (job.is_last)
    s.grammars.loaded[job.slot] = {.generated = job.generated,
                                   .count = job.position + 1,
                                   .ticket = args.ticket,
                                   .is_guess = args.is_guess};
}
