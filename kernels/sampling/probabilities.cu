// The distribution that `sample` draws from: find the kept set and its mass, then write the row.
#include "sampling/batch.cuh"
#include "sampling/kept.cuh"

struct ProbabilitiesArgs {
  Batch batch;
  Array out;
  i64 columns;  // may exceed the vocabulary
};

template <class T>
__global__ void __launch_bounds__(512, 2)
    probabilities(const GRID_CONSTANT ProbabilitiesArgs args) {
  await_earlier_kernels();
  using R = Row<T, Bitmask>;
  const Team team(args.batch.blocks);
  const RowIndex index = locate(args.batch.shape, team.row());
  const R row = masked_row<T>(args.batch, index);
  team.meet();
  const Filters filters = row_filters(args.batch, index);
  if (threadIdx.x == 0) shared<R>() = row;
  if (!scan_row(row, {filters.scale, false, false, true}, team)) return;
  team.await_summary();

  const u32 peak = row_peak(shared<Summary>().tiles);
  const Weights weights{value_at(peak), filters.scale};
  Key edge = ~Key(0);
  float total = 1;
  if (row_status(filters, peak) == STATUS_OK) {
    KeptSet<R> kept(filters, weights);
    edge = kept.find_edge();
    total =
        Weights::to_weight(filters.any() ? measure(Tokens<R>(), edge, weights).mass : kept.total);
  }

  float* out = &args.out.at<float>(index);
#pragma unroll 4
  for (i64 id = threadIdx.x; id < args.columns; id += blockDim.x) {
    const float x = id < row.logits.size ? row.at(id) : -INF;
    out[id] = x == x && make_key(level_of(x), id) >= edge ? weights.of(x) / total : 0;
  }
}
