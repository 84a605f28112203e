// Puts a search in a slot, with one live beam that is empty. One block.
#include "beam/state.cuh"

struct BeamStartArgs {
  BeamState state;
  Search search;
  const int* upload;  // as RuledRow::load takes it
  int slot;
};

__global__ void beam_start(const GRID_CONSTANT BeamStartArgs args) {
  await_earlier_kernels();
  const BeamState& s = args.state;
  RuledRow{args.search.rules, s.store, args.slot, 0}.load(args.upload);
  if (threadIdx.x) return;
  s.searches[args.slot] = args.search;
  s.beams[args.slot * s.width] = {};
  s.finish[args.slot] = FINISH_RUNNING, s.status[args.slot] = STATUS_OK;
}
