// The whole decode step for each row: a draw, and its commit.
#include "decoder/commit.cuh"
#include "decoder/draw.cuh"

struct DecoderStepArgs {
  DecoderState state;
  Array logits, slots, bitmask, out;
  int mask_words;  // negative if there is no mask
  int blocks;      // a row
};

// Everything after the draw. The whole block calls it.
template <class R>
__device__ __forceinline__ void conclude(const DecoderStepArgs& args, int row, Drawn drawn) {
  const DecoderState& s = args.state;
  const Turn turn = shared<Turn>();
  const int status = drawn.status();
  if (threadIdx.x == 0) shared<Run>().tokens[0] = drawn.token();
  __syncthreads();  // the marks and bans are about to change
  if (threadIdx.x == 64) args.out.at<i64>(row) = status ? s.pad_id : drawn.token();
  if (!status) {
    write_records<R>(turn, s.records, i64(turn.slot) * s.max_length + turn.generated, drawn);
    append(s, turn, 1);
  }
  const bool renews = !status & turn.request.rules.bans_by_history();
  if (warp() == 3) store_verdict(s, turn, judge(s, turn, !status), status);
  if (renews) renew_bans(s, 1);
}

template <class T>
__global__ void __launch_bounds__(512, 2) decoder_step(const GRID_CONSTANT DecoderStepArgs args) {
  await_earlier_kernels();
  using R = Row<T, Penalties>;
  const DecoderState& s = args.state;
  const Team team(args.blocks);
  const int row = team.row();
  const Logits<T> logits{&args.logits.at<char>(row), args.logits.step, s.vocab_size};
  team.prefetch_row(logits);
  load_turn(s, slot_of(s, args.slots, row));
  team.meet();
  __syncthreads();

  const Turn turn = turn_after(s, 0);
  if (turn.room() <= 0) {
    if (team.rank() == 0 && threadIdx.x == 0) args.out.at<i64>(row) = s.pad_id;
    return team.leave();
  }
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, row);
  if (scan_turn<Penalties>(s, turn, 0, logits, mask, nullptr, team))
    conclude<R>(args, team.row(), draw_turn<R>(s, team));
}
