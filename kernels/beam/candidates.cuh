// One request's candidates as a KeySource (core/select.cuh), found through the peaks that
// `beam_scan` left. A candidate is a live beam with one more token. Its key's id has the token in
// the low ID_BITS and the beam above them, so ties go to the lower beam.
#pragma once
#include "beam/rows.cuh"
#include "core/select.cuh"

__device__ __forceinline__ int beam_of(Key key) { return id_of(key) >> ID_BITS; }
__device__ __forceinline__ int token_of(Key key) { return id_of(key) % (1u << ID_BITS); }

// A key for each tile or share of the live beams, made of its peak and the highest id that it
// covers.
struct CandidatePeaks {
  const u32* peaks;
  int live, vocab_size;
  int shares;  // how many shares one peak covers: 32 for tiles, or 1

  __device__ u32 per_beam() const { return count_tiles(vocab_size) * (shares == 1 ? 32 : 1); }
  __device__ int count() const { return live * per_beam(); }
  __device__ u32 ordered(u32 i) const { return peaks[i]; }

  __device__ Key key(u32 i) const {
    const u32 last_share = (i % per_beam() + 1) * shares - 1;
    return make_key(peaks[i], (i / per_beam() << ID_BITS) + last_id(last_share, vocab_size));
  }
};

// The CandidatePeaks of the shares in a list. An entry of the list is beam * MAX_SHARES + share.
struct ListedPeaks {
  CandidatePeaks all;
  const u32* list;
  int listed;

  __device__ int count() const { return listed; }
  __device__ u32 index(u32 i) const {
    return list[i] / MAX_SHARES * all.per_beam() + list[i] % MAX_SHARES;
  }
  __device__ u32 ordered(u32 i) const { return all.ordered(index(i)); }
  __device__ Key key(u32 i) const { return all.key(index(i)); }
};

// Where this request's part of the peaks and of the list of shares starts. One thread computes it.
struct RequestPeaks {
  Peaks peaks;
  u32* list;
  int tiles;  // the number of tiles in each beam's row

  __device__ static RequestPeaks of(const BeamState& s, Peaks all) {
    const int tiles = count_tiles(s.vocab_size);
    const i64 first = i64(blockIdx.x) * s.width * tiles;
    return {.peaks = {.shares = all.shares + first * 32, .tiles = all.tiles + first},
            .list = s.share_list + first * 32,
            .tiles = tiles};
  }
};

constexpr int TILE_BATCH = 4096;

// The state of `Candidates::list_shares`. The list of shares itself is in global memory.
struct ListedShares {
  Key bound;             // the bound for which the shares were listed
  u32 shares, tiles;     // how many of each are listed
  u16 list[TILE_BATCH];  // the listed tiles of the present batch
};

// The KeySource itself. It reads the request from `shared<BeamRequest>()` and
// `shared<RequestPeaks>()`, and the request's slot is the block's index.
template <class T>
struct Candidates {
  const BeamStepArgs& args;
  bool unfinished_only;

  __device__ int first_row() const { return blockIdx.x * args.state.width; }
  __device__ const Beam& beam(int i) const { return args.state.beams[first_row() + i]; }
  __device__ RowRules row_rules() const {
    return {
        .rules = shared<BeamRequest>().rules, .store = args.state.store, .slot = blockIdx.x,
        .row = 0};
  }

  __device__ Row<T, ScoreEdits> row(int i) const {
    return beam_row<T>(args, shared<BeamRequest>(), blockIdx.x, first_row() + i,
                       args.state.normalisers[first_row() + i], beam(i).cum_logprob);
  }

  __device__ static Peaks request_peaks() { return shared<RequestPeaks>().peaks; }
  __device__ static u32* list() { return shared<RequestPeaks>().list; }

  // Returns the peaks from which to bound the kth best candidate. Those of tiles are quicker to go
  // through, but give a tight bound only if there are many tiles.
  __device__ CandidatePeaks peaks(int k) const {
    const int live = shared<BeamRequest>().live, size = args.state.vocab_size;
    if (live * shared<RequestPeaks>().tiles >= 4 * k)
      return {.peaks = request_peaks().tiles, .live = live, .vocab_size = size, .shares = 32};
    return {.peaks = request_peaks().shares, .live = live, .vocab_size = size, .shares = 1};
  }

  __device__ ListedPeaks listed_peaks() const {
    return {.all = {.peaks = request_peaks().shares,
                    .live = 0,
                    .vocab_size = args.state.vocab_size,
                    .shares = 1},
            .list = list(),
            .listed = int(shared<ListedShares>().shares)};
  }

  // Says whether the candidate's token is an end id or, with a trie, a leaf.
  __device__ __noinline__ bool finishes_beam(Key key) const {
    const Trie& trie = args.state.trie;
    if (!trie.tokens) return row_rules().is_end_id(token_of(key));
    return is_leaf(trie, child_of(trie, beam(beam_of(key)).node, token_of(key)));
  }

  // Returns the Beam that a candidate becomes.
  __device__ Beam extended(Key key) const {
    const int parent = beam_of(key), token = token_of(key);
    Row<T, ScoreEdits> logprobs = row(parent);
    logprobs.edits.cum_logprob = 0;
    const Trie& trie = args.state.trie;
    const int node = trie.tokens ? child_of(trie, beam(parent).node, token) : 0;
    return {.parent = parent,
            .token = token,
            .node = node,
            .logprob = logprobs.at(token),
            .cum_logprob = value_of(key)};
  }

  // Appends to the list those shares of the request's ith tile that may reach the bound.
  __device__ __forceinline__ static void list_tile_shares(u32 i, Key bound) {
    const u32 tiles = shared<RequestPeaks>().tiles, beam = i / tiles, first = i % tiles * 32;
    const u32* peaks = Candidates::request_peaks().shares + i * 32;
    u32 hits = 0;
#pragma unroll
    for (int n = 0; n < 32; n += 4) {
      const uint4 four = load_global(reinterpret_cast<const uint4*>(peaks + n));
      const u32 least = bound >> 32;
      hits |= ((four.x >= least) | (four.y >= least) << 1 | (four.z >= least) << 2 |
               (four.w >= least) << 3) << n;
    }
    for (; hits; hits &= hits - 1) {
      const u32 n = __ffs(hits) - 1;
      if (make_key(peaks[n], (beam << ID_BITS) + first_id(first + n)) < bound) continue;
      list()[atomic_next_index(&shared<ListedShares>().shares)] = beam * MAX_SHARES + first + n;
    }
  }

  // Lists the shares that may reach the bound. Their tiles are few and lie close together, so the
  // tiles are listed first, a batch at a time, and then divided evenly among the threads.
  __device__ __noinline__ static void list_shares(Key bound) {
    const u32 tiles = shared<RequestPeaks>().tiles, count = shared<BeamRequest>().live * tiles;
    const u32* peaks = Candidates::request_peaks().tiles;
    ListedShares& listed = shared<ListedShares>();
    __syncthreads();
    if (threadIdx.x == 0) listed.bound = bound, listed.shares = 0;
#pragma unroll 1
    for (u32 first = 0; first < count; first += TILE_BATCH) {
      if (threadIdx.x == 0) listed.tiles = 0;
      __syncthreads();
#pragma unroll 1
      for (u32 n = threadIdx.x, i = first + n; n < TILE_BATCH && i < count;
           n += blockDim.x, i += blockDim.x)
        if (peaks[i] >= bound >> 32 &&
            make_key(peaks[i], (i / tiles << ID_BITS) + i % tiles * SLAB) >= bound)
          listed.list[atomic_next_index(&listed.tiles)] = n;
      __syncthreads();
#pragma unroll 1
      for (u32 n = threadIdx.x; n < listed.tiles; n += blockDim.x)
        list_tile_shares(first + listed.list[n], bound);
      __syncthreads();
    }
  }

  // `list_shares` must have been called before, with any bound.
  template <class F>
  __device__ __forceinline__ void for_each(Key bound, F visit) const {
    if (bound == shared<ListedShares>().bound) __syncthreads();
    else list_shares(bound);
    const u32* list = this->list();
    const u32 chunks = LANE_CHUNKS * shared<ListedShares>().shares;
    const auto if_wanted = [&](Key key) {
      if (!unfinished_only || !finishes_beam(key)) visit(key);
    };
#pragma unroll 1
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x) {
      const u32 beam = list[i / LANE_CHUNKS] / MAX_SHARES;
      const u32 share = list[i / LANE_CHUNKS] % MAX_SHARES;
      row(beam).visit_chunks(nth_id(share, i % LANE_CHUNKS * CHUNK), beam << ID_BITS, bound,
                             if_wanted);
    }
    __syncthreads();
  }
};
