// How a step uses a grammar's masks. The host makes them, and `load_masks` merges them into the
// bitmaps of allowed ids, so the scan treats them as any other bans. What is left to do here is to
// check that they were made for these very tokens, and to tell the host which tokens followed.
#pragma once
#include "decoder/snapshot.cuh"

// Besides a Status, these may take the place of a draw.
constexpr int GRAMMAR_COMPLETE = 16;  // nothing can follow, and there is no end id to say so
constexpr int NOT_REACHED = 17;       // the host guessed the drafts wrongly when it made the masks

// Returns STATUS_OK if the token after `drafted` pending tokens has its mask and can be drawn.
__device__ __forceinline__ int grammar_status(const DecoderState& s, int drafted) {
  const RequestSnapshot& snapshot = shared<RequestSnapshot>();
  const LoadedMasks loaded = s.grammars.loaded[snapshot.slot];
  if (loaded.generated != snapshot.generated) return STATUS_STALE_MASK;
  const MaskPosition* positions = s.grammars.positions_of(snapshot.slot);
  bool is_stale = drafted >= loaded.count;
#pragma unroll 1
  for (int n = 1; n <= drafted; ++n)
    is_stale |= positions[n].draft != shared<PendingTokens>().tokens[n - 1];
  if (is_stale) return loaded.is_guess ? NOT_REACHED : STATUS_STALE_MASK;
  return positions[drafted].status;
}

// Tells the host what became of the masks with this ticket. It is one word, since the host reads it
// while kernels run. The host knows the drafts, so the last token and the count give all tokens.
__device__ __forceinline__ void write_receipt(const DecoderState& s, int slot, u32 ticket,
                                              bool ended, int count, int last_token) {
  static_assert(MAX_DRAFTS + 1 < 128 && ID_BITS + 7 < 31);
  s.grammars.receipts[slot] = u64(ticket) << 32 | u32(ended) << 31 | count << ID_BITS | last_token;
}
