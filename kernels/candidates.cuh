// One request's candidates as a Source (select.cuh), through the peaks that beam_scan left.
// A key's id is the beam above ID_BITS and the token below, so ties go to the lower beam.
#pragma once
#include "beam_rows.cuh"
#include "select.cuh"

__device__ __forceinline__ int beam_of(Key key) { return id_of(key) >> ID_BITS; }
__device__ __forceinline__ int token_of(Key key) { return id_of(key) % (1u << ID_BITS); }

// The peaks of the live beams' tiles or shares, each with the highest id that it covers.
struct CandidatePeaks {
  const u32* levels;
  int live, vocab_size;
  int shares;  // under one peak: 32 or 1

  __device__ u32 each_beam() const { return count_tiles(vocab_size) * (shares == 1 ? 32 : 1); }
  __device__ int count() const { return live * each_beam(); }
  __device__ u32 level(u32 i) const { return levels[i]; }

  __device__ Key key(u32 i) const {
    const u32 last_share = (i % each_beam() + 1) * shares - 1;
    return make_key(levels[i], (i / each_beam() << ID_BITS) + last_id(last_share, vocab_size));
  }
};

// The block's request is `shared<Search>()`, and its slot is the block's number.
template <class T>
struct Candidates {
  const BeamStepArgs& args;
  bool unfinished_only;

  __device__ int first_row() const { return blockIdx.x * args.state.width; }
  __device__ const Beam& beam(int i) const { return args.state.beams[first_row() + i]; }
  __device__ i64 first_tile() const { return i64(first_row()) * count_tiles(args.state.vocab_size); }
  __device__ RuledRow ruled() const { return {shared<Search>().rules, args.state.store, blockIdx.x, 0}; }

  __device__ Row<T, Scores> row(int i) const {
    return beam_row<T>(args, shared<Search>(), blockIdx.x, first_row() + i, beam(i));
  }

  // Tiles are quicker to go through, but bound the kth candidate well only if there are many.
  __device__ CandidatePeaks peaks(int k) const {
    const BeamState& s = args.state;
    const int live = shared<Search>().live;
    if (live * count_tiles(s.vocab_size) >= 4 * k) return {s.tile_peaks + first_tile(), live, s.vocab_size, 32};
    return {s.share_peaks + first_tile() * 32, live, s.vocab_size, 1};
  }

  // Whether it is an end id or, with a trie, a leaf.
  __device__ __noinline__ bool closes(Key key) const {
    const Trie& trie = args.state.trie;
    if (!trie.tokens) return ruled().ends(token_of(key));
    return is_leaf(trie, child_of(trie, beam(beam_of(key)).node, token_of(key)));
  }

  __device__ Beam extended(Key key) const {
    const int parent = beam_of(key), token = token_of(key);
    Row<T, Scores> logprobs = row(parent);
    logprobs.edits.cum_logprob = 0;
    const Trie& trie = args.state.trie;
    const int node = trie.tokens ? child_of(trie, beam(parent).node, token) : 0;
    return {parent, token, node, logprobs.at(token), value_of(key), 0, 0};
  }

  // A thread takes a tile and lists its shares that may reach the bound; then as Tokens::for_each.
  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    const BeamState& s = args.state;
    const u32 tiles = count_tiles(s.vocab_size);
    u32* list = s.picked + first_tile() * 32;
    u32& picked = shared<Picked>().shares;
    if (threadIdx.x == 0) picked = 0;
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < shared<Search>().live * tiles; i += blockDim.x) {
      const u32 beam = i / tiles, first = i % tiles * 32, base = beam << ID_BITS;
      if (make_key(s.tile_peaks[first_tile() + i], base + first_id(first)) < bound) continue;
      const u32* levels = s.share_peaks + (first_tile() + i) * 32;
      u32 hits = 0;
#pragma unroll
      for (int n = 0; n < 32; n += 4) {
        const uint4 four = load_global(reinterpret_cast<const uint4*>(levels + n));
        const u32 least = bound >> 32;
        hits |= ((four.x >= least) | (four.y >= least) << 1 | (four.z >= least) << 2 |
                 (four.w >= least) << 3) << n;
      }
      for (; hits; hits &= hits - 1) {
        const u32 n = __ffs(hits) - 1;
        if (make_key(levels[n], base + first_id(first + n)) < bound) continue;
        list[take_number(&picked)] = beam * SHARES + first + n;
      }
    }
    __syncthreads();
    const u32 chunks = CHUNKS * picked;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x) {
      const u32 beam = list[i / CHUNKS] / SHARES, share = list[i / CHUNKS] % SHARES;
      row(beam).visit_chunks(nth_id(share, i % CHUNKS * CHUNK), beam << ID_BITS, bound, [&](Key key) {
        if (!unfinished_only || !closes(key)) visit(key);
      });
    }
    __syncthreads();
  }

  struct Picked { u32 shares; };
};
