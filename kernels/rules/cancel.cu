// Cancels a request unless it has ended, which the host cannot know without waiting.
#include "core/array.cuh"

struct CancelArgs {
  int* finish;
  bool* flags;  // Decoder's `running` or BeamSearch's `is_done`
  int slot;
  bool ended;  // what the flag of an ended request is
};

__global__ void cancel(const GRID_CONSTANT CancelArgs args) {
  await_earlier_kernels();
  if (threadIdx.x || args.finish[args.slot] != FINISH_RUNNING) return;
  args.finish[args.slot] = FINISH_CANCELLED;
  args.flags[args.slot] = args.ended;
}
