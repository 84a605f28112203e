// Puts a request in a slot, erasing only as much as the last one wrote. One block.
#include "decoder/state.cuh"

struct DecoderStartArgs {
  DecoderState state;
  Request request;
  const int* upload;  // as RuledRow::load takes it
  int slot;
};

__global__ void decoder_start(const GRID_CONSTANT DecoderStartArgs args) {
  await_earlier_kernels();
  const DecoderState& s = args.state;
  const i64 slot = args.slot, first = slot * s.max_length, end = first + s.lengths[slot];
  for (i64 i = first + threadIdx.x; i < end; i += blockDim.x)
    s.tokens[i] = s.pad_id, s.logprobs[i] = 0;
  for (i64 i = first * s.top_count + threadIdx.x; i < end * s.top_count; i += blockDim.x)
    s.top_tokens[i] = -1, s.top_logprobs[i] = -INF;

  const RuledRow ruled{args.request.rules, s.store, slot, slot};
  const History<i64> prompt = ruled.history<i64>(nullptr, 0);
  ruled.load(args.upload);
  if (ruled.rules.marked) ruled.write_marks(prompt);
  prepare_bans(ruled, prompt);
  if (threadIdx.x) return;
  s.requests[slot] = args.request;
  s.lengths[slot] = 0;
  s.last_tokens[slot] = prompt.size() ? prompt[prompt.size() - 1] : s.pad_id;
  s.running[slot] = true, s.finish[slot] = FINISH_RUNNING, s.status[slot] = STATUS_OK;
}
