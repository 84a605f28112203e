// The whole decode step for each row: `sample` on a row whose penalties and bans are applied as it
// is loaded, then the records, the stop tests, and the bans for the next step.
#include "decoder/state.cuh"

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
  for (int other = threadIdx.x; other < row; other += blockDim.x)
    taken |= args.slots.integer(other) == slot;
  return __syncthreads_or(taken) ? -1 : slot;
}

// Each kind of record has a warp of its own, so that their latencies overlap.
template <class R>
__device__ __forceinline__ void record(const DecoderState& s, const RuledRow& ruled, const Job& job,
                                       Drawn drawn) {
  const i64 slot = ruled.slot, cell = slot * s.max_length + job.noise.step;
  if (job.logprobs && warp() <= job.top_logprobs / 32)
    write_logprobs<R>(
        job, drawn, [&](float logprob) { s.logprobs[cell] = logprob; },
        [&](int place, int token, float logprob) {
          s.top_tokens[cell * s.top_count + place] = token;
          s.top_logprobs[cell * s.top_count + place] = logprob;
        });
  if (threadIdx.x == 32 && ruled.rules.marked) ruled.penalties({}, false).count(drawn.token());
  if (threadIdx.x == 64) {
    s.tokens[cell] = s.last_tokens[slot] = drawn.token();
    s.lengths[slot] = job.noise.step + 1;
  }
}

// The whole block calls this, after `record`.
__device__ __forceinline__ int test_stops(const RuledRow& ruled, const History<i64>& history,
                                          int token) {
  const Rules& rules = ruled.rules;
  const int generated = history.output_length;
  if (ruled.ends(token)) return FINISH_END;
  if (rules.tail_count && generated >= rules.min_new) {
    __syncthreads();
    const int* stops = ruled.tail();
    bool stopped = false;
    for (int i = threadIdx.x; i < rules.tail_count; i += blockDim.x)
      if (const int length = phrase_length(stops[i]); length && length <= generated)
        stopped |= history.ends_with(stops, i + 1, length);
    if (__syncthreads_or(stopped)) return FINISH_STOP;
  }
  return generated == rules.max_new ? FINISH_LENGTH : FINISH_RUNNING;
}

// Kept in shared memory, where it costs no register during the scan and the draw.
struct Targets {
  i64* out;
  int slot;
};

__device__ __forceinline__ RuledRow assigned(const DecoderState& s) {
  const int slot = shared<Targets>().slot;
  return {shared<Rules>(), s.store, slot, slot};
}

// Everything after the draw. The whole block calls it.
template <class R>
__device__ __forceinline__ void conclude(const DecoderState& s, Drawn drawn) {
  __syncthreads();  // the marks and bans are about to change
  const Job& job = shared<Job>();
  const RuledRow ruled = assigned(s);
  const i64 slot = ruled.slot;
  int finish = FINISH_ERROR;
  if (drawn.status() == STATUS_OK) {
    record<R>(s, ruled, job, drawn);
    const History<i64> history = ruled.history(s.tokens + slot * s.max_length, job.noise.step + 1);
    finish = test_stops(ruled, history, drawn.token());
    if (finish == FINISH_RUNNING) prepare_bans(ruled, history);
  }
  if (threadIdx.x != blockDim.x - 1) return;
  *shared<Targets>().out = drawn.status() ? s.pad_id : drawn.token();
  if (finish != FINISH_RUNNING)
    s.running[slot] = false, s.finish[slot] = finish, s.status[slot] = drawn.status();
}

template <class T>
__global__ void __launch_bounds__(512, 2) decoder_step(const GRID_CONSTANT DecoderStepArgs args) {
  await_earlier_kernels();
  using R = Row<T, Penalties>;
  const DecoderState& s = args.state;
  const Team team(args.blocks);
  const int row = team.row();
  const Logits<T> logits{&args.logits.at<char>(row), args.logits.step, s.vocab_size};
  const int slot = slot_of(args, row);
  const Request request = s.requests[max(slot, 0)];
  const int generated = s.lengths[max(slot, 0)], standing = s.finish[max(slot, 0)];
  team.prefetch_row(logits);
  team.meet();

  const Filters& filters = request.filters;
  const Rules& rules = request.rules;
  const int logprobs = request.logprobs;
  if (standing != FINISH_RUNNING || slot < 0) {
    if (team.rank() == 0 && threadIdx.x == 0) args.out.at<i64>(row) = s.pad_id;
    return team.leave();
  }

  const bool bans = RuledRow{rules, s.store, slot, slot}.has_bans(generated);
  const bool high_peaks = rules.marked && !rules.fines.may_raise && filters.short_list();
  const bool edit_scan = args.mask_words >= 0 || bans || (rules.marked && !high_peaks);
  const RuledRow ruled{shared<Rules>(), s.store, slot, slot};
  Penalties& scanned = shared<Penalties>();
  if (threadIdx.x == blockDim.x - 1) {
    shared<Rules>() = request.rules;
    const Noise noise{request.seed, u64(generated), 0};
    shared<Targets>() = {&args.out.at<i64>(row), slot};
    shared<Job>() = {filters, noise, logprobs, logprobs ? s.top_count : 0, false, high_peaks};
    scanned = ruled.penalties(row_mask(args.bitmask, args.mask_words, row), bans);
    shared<R>() = {logits, scanned, scanned.active()};
    if (high_peaks) scanned.marks = {};
  }
  if (edit_scan) __syncthreads(), ruled.prefetch_state();

  const Wanted wanted = wanted_for(filters, logprobs, high_peaks);
  if (!scan_row(Row<T, const Penalties&>{logits, scanned, edit_scan}, wanted, team)) return;
  assigned(s).prefetch_state();
  conclude<R>(s, sample_row<R>(team));
}
