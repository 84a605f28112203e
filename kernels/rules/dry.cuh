// DRY ("don't repeat yourself") penalises each token that would extend a repeat of earlier ids, and
// more so the longer the repeat is. cupydecode/reference/penalties.py defines it.
//
// Whenever the history grows, the block searches it and writes a hash table of those tokens, each
// with the length of its repeat. They are all in the history and so have marks
// (rules/penalties.cuh), which lets a scan skip the table for all other tokens. A step skips it for
// MARK_SEEN too, so the search adds MARK_DRY to that.
#pragma once
#include "core/hash.cuh"
#include "rules/bans.cuh"
#include "rules/penalties.cuh"

// An entry is `id << MATCH_BITS | length`, or 0 if it is free.
constexpr int MATCH_BITS = 7;
static_assert(MAX_DRY_MATCH < 1 << MATCH_BITS && MAX_DRY_MATCH <= 64);

struct DryTable {
  const u32* entries;
  const float* losses;  // what a token loses, by the length of its repeat
  u32 capacity;         // 0 if no token loses anything

  __device__ float penalised(float x, u32 id) const {
    u32 index = hash_home(id, capacity);
#pragma unroll 1
    for (u32 remaining = capacity; remaining; --remaining, index = hash_next(index, capacity)) {
      const u32 entry = load_global(entries + index);
      if (!entry) break;
      if (entry >> MATCH_BITS == id) return ieee_add(x, -losses[entry % (1 << MATCH_BITS)]);
    }
    return x;
  }
};

// Returns how many ids, up to `most`, both the history and its first `end` ids end with. Unlike
// History::match_length, it has several loads in flight, since long matches are common here.
__device__ __forceinline__ int repeat_length(const History& history, int end, int most) {
  most = min(most, end);
#pragma unroll 1
  for (int count = 0; count < most; count += 8) {
    u32 differ = 0;
    unrolled<8>([&](int n) {
      const int back = min(count + n + 1, most);
      differ |= (history[end - back] != history[history.size() - back]) << n;
    });
    if (differ) return count + __ffs(differ) - 1;
  }
  return most;
}

// Keeps the larger of a token's entries. Returns false if it finds no room within `probes` places.
// Several threads may call this at once.
__device__ __forceinline__ bool insert_repeat(u32* entries, u32 capacity, u32 probes, u32 entry) {
  u32 index = hash_home(entry >> MATCH_BITS, capacity);
#pragma unroll 1
  for (; probes; --probes, index = hash_next(index, capacity)) {
    u32 found = *(volatile u32*)(entries + index);
    if (!found && !(found = atomicCAS(entries + index, 0u, entry))) return true;
    if ((found ^ entry) >> MATCH_BITS) continue;
    if (found < entry) atomicMax(entries + index, entry);
    return true;
  }
  return false;
}

// The memory of the slots that have used DRY, which cupydecode/_decoder/dry.py allocates.
struct DryStore {
  u64* addresses;  // of each slot's words, or 0
  int bitmap_words, table_words;
};

// One slot's part of the DryStore. It holds the losses and the allowed length, a bitmap of the
// breakers, and a table for each draft position. A table's capacity is in the first of the four
// words before its entries.
struct Dry {
  u32* words;
  int bitmap_words, table_words;
  u32 vocab_size;

  __device__ int allowed_length() const { return max(int(words[MAX_DRY_MATCH + 1]), 1); }
  __device__ TokenBitmap breakers() const { return {words + DRY_SETTINGS, vocab_size}; }
  __device__ bool is_breaker(u32 id) const {
    return id < vocab_size && breakers().words[id / 32] >> id % 32 & 1;
  }
  __device__ u32* entries(int position) const {
    return words + DRY_SETTINGS + bitmap_words + i64(position) * table_words + 4;
  }

  __device__ DryTable table(int position) const {
    if (!words) return {};
    return {.entries = entries(position),
            .losses = reinterpret_cast<const float*>(words),
            .capacity = entries(position)[-4]};
  }

  // Returns how many of the history's last ids, up to MAX_DRY_MATCH, follow its last breaker. The
  // whole warp calls this.
  __device__ int tail_length(const History& history) const {
    const auto ends_tail = [&](int back) {
      return back >= history.size() || is_breaker(history[history.size() - 1 - back]);
    };
    const bool near = ends_tail(lane()), far = ends_tail(lane() + 32);
    return min(warp_min(near ? lane() : far ? lane() + 32 : 64), u32(MAX_DRY_MATCH));
  }
};

// Writes the table for the token that follows `history`. A small table nearly always has room, and
// is quick to clear. Otherwise the search is repeated with one that cannot fill up. The whole block
// calls this.
__device__ __noinline__ void write_dry_table(Dry dry, History history, int position, Marks marks) {
  if (!dry.words) return;
  const int size = history.size(), longest = dry.tail_length(history), least = dry.allowed_length();
  u32* entries = dry.entries(position);
  u32 capacity = SMALL_DRY_TABLE, probes = 16;
  bool any = false;
#pragma unroll 1
  while (__syncthreads_or(longest >= least)) {
    fill_words(entries, capacity, 0);
    __syncthreads();
    bool is_full = false;
    history.for_each_index_of(history[max(size - 1, 0)], [&](int i) {
      if (i + 1 >= size) return;
      const u32 id = history[i + 1];
      const int length = repeat_length(history, i + 1, longest);
      if (length < least || id >= dry.vocab_size || dry.is_breaker(id)) return;
      if (!position && marks.of(id) == MARK_SEEN) marks.add(id, MARK_DRY);
      any = true, is_full |= !insert_repeat(entries, capacity, probes, id << MATCH_BITS | length);
    });
    if (!__syncthreads_or(is_full) || probes == capacity) break;
    // At most every second id of the history is such a token.
    probes = capacity = min(size + 4 & ~3, dry.table_words - 4);
  }
  any = __syncthreads_or(any);
  if (threadIdx.x == 0) entries[-4] = any ? capacity : 0;
}
