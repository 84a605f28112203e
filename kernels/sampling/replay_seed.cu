// Adds the number of replays so far to a seed, so that no two replays of a graph share one.
#include "core/array.cuh"

struct ReplaySeedArgs {
  const i64* seed;
  i64* out;
  bool captured;  // a launch outside a graph only copies the seed
};

// This counter is loaded with the kernel, once for each device, so it is in no graph's memory pool.
__device__ u64 replays = 0;

__global__ void replay_seed(const GRID_CONSTANT ReplaySeedArgs args) {
  await_earlier_kernels();
  if (threadIdx.x) return;
  // The update is atomic, since graphs may replay on several streams at once.
  const u64 count = args.captured ? atomicAdd(&replays, u64(1)) + 1 : 0;
  *args.out = i64(u64(*args.seed) + count);
}
