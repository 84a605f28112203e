// One whole decode step for each row: it draws a token, or takes the one that the caller gives, and
// commits it.
#include "decoder/commit.cuh"
#include "decoder/draw.cuh"

struct DecoderStepArgs {
  Array tokens;
  DecoderState state;
  Array logits, slots, bitmask, out;
  int mask_words;  // negative if there is no mask
  int blocks;      // blocks per row
  bool has_tokens;
};

// Returns the token that the caller gives for a row, UNFORCED, or MAX_VOCAB if it is too large.
__device__ __noinline__ int given_token(const Array& tokens, int row) {
  const i64 token = tokens.integer(row);
  return token < 0 && tokens.kind == 'i' ? UNFORCED : int(min(u64(token), u64(MAX_VOCAB)));
}

// Writes the drawn token, appends it to the output and checks for a stop. The whole block calls
// this.
template <class R>
__device__ __forceinline__ void commit_draw(const DecoderStepArgs& args, int row,
                                            DrawResult drawn) {
  const DecoderState& s = args.state;
  const RequestSnapshot snapshot = shared<RequestSnapshot>();
  const int status = status_of(snapshot, drawn);
  if (threadIdx.x == 0) shared<PendingTokens>().tokens[0] = drawn.token();
  __syncthreads();  // the marks and bans are about to change
  if (threadIdx.x == 64) args.out.at<i64>(row) = status ? s.pad_id : drawn.token();
  if (!status) {
    write_records<R>(snapshot, s.records, i64(snapshot.slot) * s.max_length + snapshot.generated,
                     drawn);
    append(s, snapshot, 1);
  }
  const bool follows = !status & snapshot.request.follows_history;
  if (warp() == 3) store_stop_result(s, snapshot, check_stops(s, snapshot, !status), status);
  if (follows) follow_history(s, 1);
}

// Commits a token that is given or forced, without reading the logits. Every thread of the cluster
// calls this.
template <class R>
__device__ __noinline__ void commit_without_scan(const DecoderStepArgs& args, Cluster cluster) {
  const int logprobs = shared<RequestSnapshot>().request.logprobs;
  const int top = logprobs ? args.state.top_count : 0;
  if (threadIdx.x == 0) shared<SampleJob>() = {.logprobs = logprobs, .top_logprobs = top};
  cluster.skip_scan();
  __syncthreads();
  if (cluster.rank() == 0) commit_draw<R>(args, cluster.row(), take_forced<R>(cluster));
}

template <class T>
__global__ void __launch_bounds__(512, 2) decoder_step(const GRID_CONSTANT DecoderStepArgs args) {
  await_earlier_kernels();
  using R = Row<T, StepEdits>;
  const DecoderState& s = args.state;
  const Cluster cluster(args.blocks);
  const int row = cluster.row();
  const Logits<T> logits{&args.logits.at<char>(row), args.logits.step, s.vocab_size};
  // A branch here would make the kernel spill registers.
  cluster.prefetch_row(Logits<T>{logits.data, logits.step, args.has_tokens ? 0 : logits.size});
  load_snapshot(s, slot_of(s, args.slots, row));
  cluster.wait_for_start();
  __syncthreads();

  RequestSnapshot snapshot = shared<RequestSnapshot>();
  if (snapshot.tokens_left() <= 0) {
    if (cluster.rank() == 0 && threadIdx.x == 0) args.out.at<i64>(row) = s.pad_id;
    return cluster.skip_scan();
  }
  if (may_be_forced(snapshot, 0) | args.has_tokens) {
    find_forced(s, 0, args.has_tokens ? given_token(args.tokens, cluster.row()) : UNFORCED);
    snapshot = shared<RequestSnapshot>();
    if (snapshot.forced != UNFORCED && snapshot.request.logprobs != LOGPROBS_RAW)
      return commit_without_scan<R>(args, cluster);
  }
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, row);
  if (scan_request<StepEdits>(s, snapshot, 0, logits, mask, nullptr, cluster))
    commit_draw<R>(args, cluster.row(), draw_token<R>(s, cluster));
}
