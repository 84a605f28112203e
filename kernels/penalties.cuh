// Bias, penalties and bans as the Edits of a Row (row.cuh), with no dense table of counts.
//
// Each token has a 4-bit mark, so one word covers a chunk and is nearly always 0:
//
//   0  untouched                 2 to 13  generated mark - 1 times
//   1  in the prompt only        14, 15   see the hash table; 15 if it is in the history
//
// The table holds the few tokens that have a bias, or a count too large for a mark.
#pragma once
#include "row.cuh"

constexpr u32 SEEN = 1, TABLED = DIRECT_COUNT + 2;
static_assert((TABLED | SEEN) == 15);

__device__ __forceinline__ void add_mark(u32* marks, u32 id, u32 bits) {
  atomicOr(marks + id / CHUNK, bits << id % CHUNK * 4);
}

struct Entry {
  int id;  // negative if the entry is free
  int count;
  float bias;
};

// Open addressing. It is never full.
struct Table {
  Entry* entries;
  u32 capacity;

  __device__ u32 home(int id) const { return u64(u32(id) * 2654435761u) * capacity >> 32; }
  __device__ u32 next(u32 place) const { return place + 1 < capacity ? place + 1 : 0; }

  // The id must be there.
  __device__ Entry& find(int id) const {
    u32 place = home(id);
    while (entries[place].id != id) place = next(place);
    return entries[place];
  }

  // The id must not be there. Threads may insert different ids at once.
  __device__ void insert(Entry entry) const {
    u32 place = home(entry.id);
    while (atomicCAS(&entries[place].id, -1, entry.id) != -1) place = next(place);
    entries[place].count = entry.count, entries[place].bias = entry.bias;
  }
};

struct Penalties {
  Bitmask mask;
  u32* allowed;  // laid out as a bitmask; null if nothing is banned
  u32* marks;    // null if there is no bias or penalty
  Table table;
  float repetition, frequency, presence;

  struct Fetched {
    u32 mask, allowed, marks;
  };

  __device__ bool active() const { return mask.active() || allowed || marks; }

  __device__ Fetched fetch(u32 id) const {
    return {mask.fetch(id), allowed ? allowed[id / 32] : ~0u, marks ? marks[id / CHUNK] : 0};
  }

  template <int N>
  __device__ __forceinline__ void apply(Fetched fetched, u32 id, float* x) const {
    u32 pending = N == CHUNK ? fetched.marks : fetched.marks >> id % CHUNK * 4 & 15;
    while (pending) {
      // Selects, not indices, so that x stays in registers.
      const int marked = (__ffs(pending) - 1) / 4;
      float value = x[0];
#pragma unroll
      for (int i = 1; i < N; ++i) value = i == marked ? x[i] : value;
      value = adjusted(value, id + marked, pending >> 4 * marked & 15);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = i == marked ? value : x[i];
      pending &= ~(15u << 4 * marked);
    }
    if (const u32 word = fetched.mask & fetched.allowed; ~word) mask.apply<N>(word, id, x);
  }

  __device__ __forceinline__ float adjusted(float x, int id, u32 mark) const {
    int count = mark - 1;
    if (mark >= TABLED) {
      const Entry& entry = table.find(id);
      x = ieee_add(x, entry.bias), count = entry.count;
      if (mark == TABLED) return x;
    }
    x = int(__float_as_uint(x)) > 0 ? ieee_div(x, repetition) : ieee_mul(x, repetition);
    return count ? ieee_add(x, -ieee_add(ieee_mul(frequency, count), presence)) : x;
  }

  // Counts a generated token. One thread calls it.
  __device__ void count(int id) const {
    const int shift = id % CHUNK * 4;
    const u32 word = marks[id / CHUNK], mark = word >> shift & 15;
    u32 raised = max(mark, SEEN) + 1;
    if (mark >= TABLED) ++table.find(id).count;
    else if (raised == TABLED) table.insert({id, DIRECT_COUNT + 1, 0});
    if (raised >= TABLED) raised = TABLED | SEEN;
    marks[id / CHUNK] = word ^ (mark ^ raised) << shift;
  }
};
