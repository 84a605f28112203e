// Cancels a request unless it has already ended, which the host could not know without waiting.
#include "core/array.cuh"

struct CancelArgs {
  int* finish;
  bool* flags;  // Decoder's `running` or BeamSearch's `is_done`
  int slot;
  bool flag_if_cancelled;  // the value that `flags` holds for an ended request
};

__global__ void cancel(const GRID_CONSTANT CancelArgs args) {
  await_earlier_kernels();
  if (threadIdx.x || args.finish[args.slot] != FINISH_RUNNING) return;
  args.finish[args.slot] = FINISH_CANCELLED;
  args.flags[args.slot] = args.flag_if_cancelled;
}
