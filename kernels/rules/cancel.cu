// Cancels a request unless it has ended, which the host cannot know without waiting.
#include "core/array.cuh"

struct CancelArgs {
  int* finish;
  bool* flags;  // Decoder's `running` or BeamSearch's `is_done`: either way, the slot's flips
  int slot;
};

__global__ void cancel(const GRID_CONSTANT CancelArgs args) {
  await_earlier_kernels();
  if (threadIdx.x || args.finish[args.slot] != FINISH_RUNNING) return;
  args.finish[args.slot] = FINISH_CANCELLED;
  args.flags[args.slot] = !args.flags[args.slot];
}
