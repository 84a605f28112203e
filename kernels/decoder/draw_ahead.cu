// Draws the token that would follow some drafts: the first half of `verify`, and all of `draft`.
//
// The teams go through all rows' first positions, then their second, and so on. So at large batch a
// position mostly starts after the one before it has ended, and need not be read if that differed.
#include "decoder/drafts.cuh"
#include "decoder/draw.cuh"

// Loads the first `count` drafts into the Run, and says whether the position after them is out of
// reach. The whole block calls it; it holds the barrier that `load_turn` needs.
__device__ __forceinline__ bool load_drafts(const VerifyArgs& args, int row, int slot, int count) {
  Run& run = shared<Run>();
  bool refused = false;
  if (threadIdx.x == blockDim.x - 1) run.count = count;
  if (const u32 n = threadIdx.x - 32; n < count && slot >= 0) {
    // A team's blocks could see different outcomes, and small batches gain nothing from them.
    const volatile int* outcomes = args.scratch.outcomes + slot * args.scratch.positions;
    const int outcome = args.blocks == 1 && !args.drafting ? outcomes[n] : PENDING;
    const int draft = run.tokens[n] = draft_at(args, row, n);
    refused = draft < 0 || (outcome != PENDING && outcome != draft);
  }
  return __syncthreads_or(refused);
}

// Whether the drafts end the request. The whole block calls it.
__device__ __noinline__ bool ended_by_drafts(const DecoderState& s) {
  const int count = shared<Run>().count;
  return __syncthreads_or(warp() == 0 && judge(s, shared<Turn>(), count).finish != FINISH_RUNNING);
}

// Which position a team draws.
struct Ahead {
  int row, position;
  i64 first;  // of its row's Span

  __device__ RowIndex index() const { return {first + position, u32(row)}; }
  __device__ int cell(const Scratch& scratch, int slot) const {
    return slot * scratch.positions + position;
  }

  // The first position has no bitmap of its own.
  __device__ Allowed bans(const VerifyArgs& args, const Turn& turn) const {
    const int index = cell(args.scratch, turn.slot) - turn.slot - 1;
    return turn.ruled(args.state).bitmap(args.scratch.allowed, index);
  }

  __device__ void leave(const VerifyArgs& args, int slot, int outcome) const {
    if (args.drafting) args.tokens.at<i64>(row) = max(outcome, -1);
    else if (slot >= 0) args.scratch.outcomes[cell(args.scratch, slot)] = outcome;
  }

  template <class T>
  __device__ Logits<T> logits(const VerifyArgs& args) const {
    return {&args.logits.at<char>(index()), args.logits.step, args.state.vocab_size};
  }
};

// Fills the block's Turn, Run and Ahead, and writes the position's bans if it has its own. Returns
// whether it is to be drawn, and otherwise leaves its outcome. Every thread of the team calls it.
template <class T>
__device__ __forceinline__ bool prepare(const VerifyArgs& args, Team team) {
  const DecoderState& s = args.state;
  const int row = u32(team.row()) % args.rows;
  const int position = args.drafting ? args.draft_count : u32(team.row()) / args.rows;
  const Span span = span_of(args, row);
  const Ahead at{row, position, span.first};
  const bool held = position < span.count;
  if (held & (team.blocks > 1 || !position)) team.prefetch_row(at.logits<T>(args));
  if (threadIdx.x == 0) shared<Ahead>() = at;

  const int slot = slot_of(s, args.slots, row);
  load_turn(s, slot);
  const bool refused = load_drafts(args, row, slot, position);
  const Turn turn = shared<Turn>();
  bool wanted = held & !refused & (position < turn.room());
  const bool writes_bans = (position > 0) & turn.request.rules.bans_by_history() & !team.rank();
  if (wanted & args.drafting & (position > 0)) wanted = !ended_by_drafts(s);
  if (wanted & writes_bans) {
    write_bans_after(s, position, shared<Ahead>().bans(args, shared<Turn>()));
    __threadfence();
    __syncthreads();
  }
  if (!wanted & (team.rank() == 0) & (threadIdx.x == 0)) shared<Ahead>().leave(args, slot, SKIPPED);
  return wanted;
}

template <class R>
__device__ __forceinline__ void conclude(const VerifyArgs& args, Drawn drawn) {
  const Turn turn = shared<Turn>();
  const Ahead at = shared<Ahead>();
  const int status = drawn.status();
  if (threadIdx.x == 32) at.leave(args, turn.slot, status ? FAILED - status : drawn.token());
  if (!args.drafting & !status)
    write_records<R>(turn, args.scratch.records, at.cell(args.scratch, turn.slot), drawn);
}

template <class T>
__global__ void __launch_bounds__(512, 2) draw_ahead(const GRID_CONSTANT VerifyArgs args) {
  await_earlier_kernels();
  let_next_kernel_start();
  using R = Row<T, Drafted>;
  const DecoderState& s = args.state;
  const Team team(args.blocks);
  const bool wanted = prepare<T>(args, team);
  team.meet();
  team.meet_again();
  if (!wanted) return team.leave();

  const Turn turn = turn_after(s, shared<Ahead>().position);
  const Ahead at = shared<Ahead>();
  const bool own_bans = (at.position > 0) & turn.request.rules.bans_by_history();
  const Bitmask mask = row_mask(args.bitmask, args.mask_words, at.index());
  if (scan_turn<Drafted>(s, turn, at.position, at.logits<T>(args), mask,
                         own_bans ? at.bans(args, turn).words : nullptr, team))
    conclude<R>(args, draw_turn<R>(s, team));
}
