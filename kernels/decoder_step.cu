// The whole decode step for each row: `sample` on a row whose penalties and bans are applied as it
// is loaded, then the records, the stop tests, and the bans for the next step.
#include "decoder.cuh"

struct DecoderStepArgs {
  DecoderState state;
  Array logits, slots, bitmask, out;
  int mask_words;  // negative if there is no mask
  int blocks;      // a row
};

// The row's slot, or -1 if it has none, or if an earlier row names the same one.
__device__ __forceinline__ int slot_of(const DecoderStepArgs& args, int row) {
  if (!args.slots.data) return row;
  const i64 slot = args.slots.integer(row);
  if (slot < 0 || slot >= args.state.batch_size) return -1;
  bool taken = false;
  for (int other = threadIdx.x; other < row; other += blockDim.x) taken |= args.slots.integer(other) == slot;
  return __syncthreads_or(taken) ? -1 : slot;
}

__device__ __forceinline__ void record(const DecoderState& s, const RuledRow& ruled, const Job& job,
                                       const Drawn& drawn) {
  const i64 slot = ruled.slot, cell = slot * s.max_length + job.noise.step;
  if (threadIdx.x == 0) {
    s.tokens[cell] = s.last_tokens[slot] = drawn.token;
    s.lengths[slot] = job.noise.step + 1;
    if (job.logprobs) s.logprobs[cell] = drawn.logprob;
  }
  if (threadIdx.x == 32 && ruled.rules.marked) ruled.penalties({}, false).count(drawn.token);
  if (threadIdx.x < job.top_logprobs) {
    s.top_tokens[cell * s.top_count + threadIdx.x] = drawn.top_token(threadIdx.x);
    s.top_logprobs[cell * s.top_count + threadIdx.x] = drawn.top_logprob(threadIdx.x);
  }
}

// The whole block calls this, after the token is in the history.
__device__ __forceinline__ int test_stops(const RuledRow& ruled, const History<i64>& history, int token) {
  const Rules& rules = ruled.rules;
  const int generated = history.output_length;
  if (ruled.ends(token)) return FINISH_END;
  if (rules.tail_count && generated >= rules.min_new) {
    const int* stops = ruled.tail();
    bool stopped = false;
    for (int i = threadIdx.x; i < rules.tail_count; i += blockDim.x)
      if (const int length = phrase_length(stops[i]); length && length <= generated)
        stopped |= history.ends_with(stops, i + 1, length);
    if (__syncthreads_or(stopped)) return FINISH_STOP;
  }
  return generated == rules.max_new ? FINISH_LENGTH : FINISH_RUNNING;
}

template <class T>
__global__ void __launch_bounds__(512, 2) decoder_step(const GRID_CONSTANT DecoderStepArgs args) {
  using R = Row<T, Penalties>;
  const DecoderState& s = args.state;
  const Team team(args.blocks);
  const int row = team.row();
  const Logits<T> logits{&args.logits.at<char>(row), args.logits.step, s.vocab_size};
  team.begin(logits);

  const int slot = slot_of(args, row);
  const RuledRow ruled{shared<Rules>(), s.store, slot, slot};
  Job& job = shared<Job>();
  bool running = false;
  if (slot >= 0 && threadIdx.x == 0) {
    const Request r = s.requests[slot];
    const int generated = s.lengths[slot];
    running = s.finish[slot] == FINISH_RUNNING;
    shared<Rules>() = r.rules;
    job = {r.filters, {r.seed, u64(generated), 0}, r.logprobs, r.logprobs ? s.top_count : 0, false};
    const Bitmask mask = row_mask(args.bitmask, args.mask_words, row);
    const Penalties penalties = ruled.penalties(mask, ruled.has_bans(generated));
    shared<R>() = {logits, penalties, penalties.active()};
  } else if (slot >= 0) {
    ruled.prefetch_state(team.first_tile());
  }
  if (!__syncthreads_or(running)) {
    if (team.rank() == 0 && threadIdx.x == 0) args.out.at<i64>(row) = s.pad_id;
    return;
  }

  if (!scan_row(shared<R>(), wanted_for(job.filters, job.logprobs), team)) return;
  const Drawn drawn = sample_row<R>(job, team);
  __syncthreads();  // the marks and bans are about to change

  int finish = FINISH_ERROR;
  if (drawn.status == STATUS_OK) {
    record(s, ruled, job, drawn);
    __syncthreads();
    const History<i64> history = ruled.history(s.tokens + i64(slot) * s.max_length, job.noise.step + 1);
    finish = test_stops(ruled, history, drawn.token);
    if (finish == FINISH_RUNNING) prepare_bans(ruled, history);
  }
  if (threadIdx.x) return;
  args.out.at<i64>(row) = drawn.status ? s.pad_id : drawn.token;
  if (finish != FINISH_RUNNING) s.running[slot] = false, s.finish[slot] = finish, s.status[slot] = drawn.status;
}
