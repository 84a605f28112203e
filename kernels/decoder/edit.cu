// Writes the logits that a step would filter, as float32. Each warp takes one slab, and copies it
// with -inf for the banned tokens. It then overwrites the few tokens that have marks.
#include "decoder/draw.cuh"

struct EditArgs {
  DecoderState state;
  Array logits, slots, bitmask, out;
  int mask_words;  // negative if there is no mask
  int rows;
};

// Calls `write(id, value)` for each id of the slab that starts at `first`. Neighbouring lanes take
// neighbouring ids, so that loads and stores are coalesced at any alignment. `banned` is the
// EditBits::banned of this lane's share. The whole warp calls this.
template <class T, class F>
__device__ __forceinline__ void copy_slab(const Logits<T>& logits, int first, u32 banned, F write) {
  constexpr int PER_LANE = SLAB / 32, PER_STRIDE = CHUNK_STRIDE / 32;
  const int id = first + lane(), remaining = logits.size - id;
  const char* from = logits.data + id * logits.step;
  float x[PER_LANE];
  unrolled<PER_LANE>([&](int n) {
    x[n] = 32 * n < remaining ? logits.read(from) : 0;
    from = opaque(from + 32 * logits.step);
  });
  unrolled<PER_STRIDE>([&](int n) {
    const u32 bits = __shfl_sync(~0u, banned, (32 * n + lane()) / CHUNK) >> lane() % CHUNK;
    unrolled<LANE_CHUNKS>([&](int chunk) {
      if (bits >> chunk * CHUNK & 1) x[chunk * PER_STRIDE + n] = -INF;
    });
  });
  unrolled<PER_LANE>([&](int n) {
    if (32 * n < remaining) write(id + 32 * n, x[n]);
  });
}

template <class T>
__global__ void __launch_bounds__(256, 4) decoder_edit(const GRID_CONSTANT EditArgs args) {
  await_earlier_kernels();
  const DecoderState& s = args.state;
  // Low ids are the common ones and so have most marks. Their blocks take longest, and start first.
  const int row = blockIdx.x % args.rows;
  const int first = (blockIdx.x / args.rows * warps() + warp()) * SLAB;
  const Logits<T> logits{&args.logits.at<char>(row), args.logits.step, s.vocab_size};
  logits.prefetch_slab(first);
  load_snapshot(s, slot_of(s, args.slots, row));
  __syncthreads();

  const RequestSnapshot snapshot = snapshot_after(s, 0);
  const bool is_copied =
      snapshot.tokens_left() <= 0 || snapshot.forced == FAILED - GRAMMAR_COMPLETE;
  const bool is_edited = !is_copied && snapshot.forced == UNFORCED && first < s.vocab_size;
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, row);
  StepEdits& edits = shared<StepEdits>();
  if (threadIdx.x == 0) edits = {load_edits(s, snapshot, 0, mask, nullptr)};
  __syncthreads();

  const int share = first + lane() * CHUNK;
  EditBits edit{.banned = is_copied ? 0 : ~0u};
  if (is_edited) edit = edits.fetch<LANE_CHUNKS>(share);
  char* out = &args.out.at<char>(row);
  const auto write = [&](int id, float x) { *(float*)(out + id * args.out.step) = x; };
  copy_slab(logits, first, edit.banned, write);
  __syncthreads();

  for (u32 remaining = edit.marked() & ~edit.banned; remaining; remaining &= remaining - 1) {
    const int n = __ffs(remaining) - 1, id = share + nth_offset(n);
    if (id < s.vocab_size) write(id, edits.marked_value(logits.at(id), edit.mark(n), id));
  }
  if (const int forced = shared<RequestSnapshot>().forced;
      forced >= 0 && forced / SLAB * SLAB == share)
    write(forced, 0);
}
