// Log-probabilities and ranks of given tokens, and each row's entropy and best tokens.
//
// A partial launch, over a shard of the vocabulary, leaves what kernels/shards/ needs instead:
// logits in place of log-probabilities, and the number of tokens ahead in place of a rank.
#include "row/top_k.cuh"
#include "scoring/ranks.cuh"

struct ScoreArgs {
  ScoredRows rows;
  ScoreArrays out;
  bool partial;
  int columns;
  Array width;   // optional: gets `columns` in each row
  Array token_logits;  // for ranks in a partial launch: each id's logit, or NaN if it has no rank
};

// Writes the row's top tokens. It is not inlined, so that the kernel keeps no value in a register
// across a selection.
template <class R>
__device__ __noinline__ void write_top(const ScoreArgs& args, RowSoftmax softmax) {
  const int listed = list_top_k<R>(softmax.best, args.out.top_count, false);
  const RowIndex index = row_index_of(args.rows.shape, blockIdx.x / args.rows.blocks);
  const Temperature temperature = row_temperature(args.rows, index);
  args.out.set_top(index, short_list(), listed, args.rows.first, [&](float x) {
    return args.partial ? x : logprob_of(x, softmax, temperature);
  });
}

template <class T>
__global__ void __launch_bounds__(512, 2) score(const GRID_CONSTANT ScoreArgs args) {
  await_earlier_kernels();
  using R = ScoredRow<T>;
  const ScoredRows& rows = args.rows;
  const ScoreArrays& out = args.out;
  const Cluster cluster(rows.blocks);
  const RowIndex index = row_index_of(rows.shape, cluster.row());
  const R row = scored_row<T>(rows, index);
  cluster.wait_for_start();
  if (args.width.data && cluster.rank() == 0 && threadIdx.x == 0)
    args.width.at<int>(index) = args.columns;
  // Skipping a padding row would save a cluster few loads, so it scans without waiting for the ids.
  if (cluster.blocks == 1 && is_padding(rows, index))
    return write_blanks(rows, out, index, STATUS_OK);

  const auto logit = [&](u32 token) { return row.at(min(token - rows.first, u32(rows.size))); };
  const auto key = [&](int n) {
    const int token = row_token(rows, index, n);
    if (token < 0) return Key(0);
    const float x = args.partial ? args.token_logits.at<float>(index, n) : logit(token);
    return x == x ? rank_key(rows, token, x) : 0;
  };
  const bool ranks = out.ranks.data, sums = !args.partial || out.softmax.data;
  const ScoreScanOptions options{.scale = sums ? row_temperature(rows, index).scale : 0,
                                 .entropy_sum = out.entropy.data != nullptr,
                                 .share_peaks = out.top_count || (ranks && rows.count > 1),
                                 .ranked = ranks && rows.count == 1 ? key(0) : 0};
  IdChecks ids;
  if (!scan_scored(rows, index, row, options, cluster, ids)) return;

  const Temperature temperature = row_temperature(rows, index);  // recomputed, or it would spill
  const u32 peak = row_peak(shared<ScanSummary>().tiles);
  const int status = ids.padding ? STATUS_OK : scored_status(peak, ids.bad || !temperature.scale);
  if (ids.padding || status) return write_blanks(rows, out, index, status);
  if (warp() && warp() * 32 >= rows.count && !options.share_peaks) return;
  const RowSoftmax softmax = row_softmax(peak, options);
  const auto to_output = [&](float x) {
    return args.partial ? x : logprob_of(x, softmax, temperature);
  };
  if (threadIdx.x == 0) out.set_row(index, STATUS_OK, softmax);
#pragma unroll 1
  for (u32 n = threadIdx.x; out.logprobs.data && n < rows.count; n += blockDim.x) {
    const int token = row_token(rows, index, n);
    out.logprobs.at<float>(index, n) = token < 0 ? 0 : to_output(logit(token));
  }
  if (ranks)
    count_all_ahead(row, rows.count, key, [&](int n, u32 ahead) {
      out.ranks.at<int>(index, n) = row_token(rows, index, n) < 0 ? 0 : ahead + !args.partial;
    });
  if (out.top_count) write_top<R>(args, softmax);
}
