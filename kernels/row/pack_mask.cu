// Packs a boolean for each token into the words of a bitmask, which is what the scans read.
//
// A warp packs one slab. Its lanes load 32 neighbouring booleans at a time, which is quick at any
// alignment, and a ballot turns them into a word. All the loads start before the first ballot.
#include "core/array.cuh"
#include "core/reduce.cuh"

struct PackMaskArgs {
  RowShape shape;
  Array flags, words;
  int vocab_size;
  int pieces;  // blocks per row
};

__global__ void pack_mask(const GRID_CONSTANT PackMaskArgs args) {
  await_earlier_kernels();
  const RowIndex row = row_index_of(args.shape, blockIdx.x / args.pieces);
  const int slab = blockIdx.x % args.pieces * warps() + warp();
  const int first = slab * SLAB + lane();
  if (slab * SLAB >= args.vocab_size) return;

  u8 flags[32];
#pragma unroll
  for (int i = 0; i < 32; ++i)
    flags[i] = first + 32 * i < args.vocab_size ? args.flags.at<u8>(row, first + 32 * i) : 0;

  u32 own = 0;  // lane i keeps the slab's word i
#pragma unroll
  for (int i = 0; i < 32; ++i)
    if (const u32 votes = __ballot_sync(~0u, flags[i] != 0); i == lane()) own = votes;
  if (const int word = slab * 32 + lane(); 32 * word < args.vocab_size)
    args.words.at<u32>(row, word) = own;
}
