// Copies the new tokens of all slots, one slot after another, into pinned host memory. It runs as
// one block and changes nothing on the device. The host says how far it has read, and polls
// `done_flag` instead of synchronising.
#include "decoder/state.cuh"

// The fields after `state` point into host memory, which cupydecode/_decoder/reporter.py lays out.
struct ReportArgs {
  DecoderState state;
  int* done_flag;        // becomes 1 if everything fitted, and 2 if not
  const int* cursors;  // per slot: how many tokens the host has, or -1 if it wants no more
  int* ends;           // per slot: the index in `tokens` at which its tokens end
  int* outcomes;       // per slot: Finish + 256 * Status, as of its last token in `tokens`
  int* tokens;
  LogprobArrays records;
  int capacity;  // how many tokens fit
};

constexpr int REPORT_THREADS = 1024;

// Where the tokens of REPORT_THREADS consecutive slots go in the report.
struct SlotRanges {
  int ends[REPORT_THREADS];
  i64 shifts[REPORT_THREADS];  // a token's index in the state, minus its index in the report

  __device__ i64 state_index(int index) const {
    int slot = 0;
    for (int half = REPORT_THREADS / 2; half; half /= 2)
      if (ends[slot + half - 1] <= index) slot += half;
    return index + shifts[slot];
  }
};

__global__ void __launch_bounds__(REPORT_THREADS) report(const GRID_CONSTANT ReportArgs args) {
  await_earlier_kernels();
  const DecoderState& s = args.state;
  SlotRanges& ranges = shared<SlotRanges>();
  const auto clamp_to_capacity = [&](u64 index) { return int(min(index, u64(args.capacity))); };
  u64 total = 0;
  for (int slot = threadIdx.x; slot - threadIdx.x < s.batch_size; slot += REPORT_THREADS) {
    const int cursor = slot < s.batch_size ? args.cursors[slot] : -1;
    const int count = cursor < 0 ? 0 : max(s.lengths[slot] - cursor, 0);
    const PrefixSum counts = block_prefix_sum(count);
    const u64 start = total + counts.before;
    ranges.ends[threadIdx.x] = clamp_to_capacity(start + count);
    ranges.shifts[threadIdx.x] = i64(slot) * s.max_length + cursor - start;
    if (slot < s.batch_size) {
      const bool whole = cursor >= 0 && start + count <= args.capacity;
      args.ends[slot] = clamp_to_capacity(start + count);
      args.outcomes[slot] = whole ? s.finish[slot] + 256 * s.status[slot] : FINISH_RUNNING;
    }
    __syncthreads();

    const i64 first = clamp_to_capacity(total), end = clamp_to_capacity(total += counts.total);
    const i64 top = s.top_count;
    for (int i = first + threadIdx.x; i < end; i += REPORT_THREADS) {
      const i64 state_index = ranges.state_index(i);
      args.tokens[i] = s.tokens[state_index];
      args.records.logprobs[i] = s.records.logprobs[state_index];
    }
    for (i64 i = first * top + threadIdx.x; i < end * top; i += REPORT_THREADS) {
      const i64 state_index = ranges.state_index(i / top) * top + i % top;
      args.records.top_tokens[i] = s.records.top_tokens[state_index];
      args.records.top_logprobs[i] = s.records.top_logprobs[state_index];
    }
  }
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *(volatile int*)args.done_flag = total > args.capacity ? 2 : 1;
}
