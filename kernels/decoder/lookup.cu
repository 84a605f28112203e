// Prompt lookup drafting, with one block for each row. It finds an earlier occurrence of the
// request's last ids, and drafts the ids that followed it.
#include "decoder/snapshot.cuh"

struct LookupArgs {
  DecoderState state;
  Array slots, out;
  int count, min_match, max_match;
};

__global__ void __launch_bounds__(512) lookup(const GRID_CONSTANT LookupArgs args) {
  await_earlier_kernels();
  const DecoderState& s = args.state;
  const int row = blockIdx.x, slot = slot_of(s, args.slots, row);
  const int last = s.last_tokens[max(slot, 0)];
  const int* ids = s.store.ids + i64(max(slot, 0)) * s.store.id_capacity;
  if (32 * threadIdx.x < s.store.id_capacity) prefetch(ids + 32 * threadIdx.x);
  load_snapshot(s, slot);
  __syncthreads();
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  const History history{.stored = ids,
                        .stored_count = snapshot.tokens_left() > 0 ? snapshot.length(s) : 0};

  // The longest match wins, then the one with most ids after it, then the latest.
  u64 best = 0;
  const int before = ids[max(history.size() - 2, 0)];
  history.for_each_index_of(last, [&](int i) {
    if (args.min_match > 1 && ids[max(i - 1, 0)] != before) return;  // a quick exit for most
    const int after = min(history.size() - 1 - i, args.count);
    const int match = after ? history.match_length(history, i + 1, args.max_match) : 0;
    if (match >= args.min_match) best = max(best, u64(match << 8 | after) << 32 | (i + 1));
  });
  best = block_max(best);
  if (warp()) return;

  // The drafts end at the first placeholder, which is an id outside the vocabulary.
  const int first = u32(best);
  int length = u8(best >> 32);
  for (int n = lane(); n - lane() < args.count; n += 32) {
    const u32 id = n < length ? ids[first + n] : ~0u;
    if (const u32 lanes = __ballot_sync(~0u, id >= s.vocab_size))
      length = min(length, n - lane() + __ffs(lanes) - 1);
    if (n < args.count) args.out.at<i64>(row, n) = n < length ? i64(id) : -1;
  }
}
