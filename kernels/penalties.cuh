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

struct Marks {
  u32* words;    // a share's words for one slab lie together
  u32* touched;  // a word for each slab, with a bit for each share that has marks in it

  __device__ u32& word(u32 id) const {
    return words[(id / SLAB * 32 + id / CHUNK % 32) * CHUNKS + id / CHUNK_GAP % CHUNKS];
  }

  __device__ bool near(u32 id) const { return load_global(touched + id / SLAB) >> id / CHUNK % 32 & 1; }

  __device__ void add(u32 id, u32 bits) const {
    atomicOr(&word(id), bits << id % CHUNK * 4);
    atomicOr(touched + id / SLAB, 1u << id / CHUNK % 32);
  }
};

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
#pragma unroll 1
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

struct Amounts {
  float repetition, frequency, presence;
  float reciprocal;  // of `repetition`, or 0 if that is far from 1
};

template <int N>
struct Values {
  float x[N];
};

// Applies the repetition penalty to every value, rounding as IEEE division does. For operands of
// ordinary size, two fused multiply-adds correct a product with the reciprocal exactly (Brisebarre,
// Muller and Raina, 2004), and unlike a division they do not branch.
template <int N>
__device__ __forceinline__ Values<N> repeated(const Values<N>& values, const Amounts& amounts) {
  const float divisor = amounts.repetition, reciprocal = amounts.reciprocal;
  const auto positive = [](float x) { return int(__float_as_uint(x)) > 0; };
  Values<N> results;
  bool ordinary = reciprocal != 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float x = values.x[i], rough = ieee_mul(x, positive(x) ? reciprocal : divisor);
    results.x[i] = positive(x) ? fmaf(fmaf(-rough, divisor, x), reciprocal, rough) : rough;
    ordinary &= !positive(x) | ((x > 0x1p-40f) & (x < 0x1p40f));
  }
  if (ordinary) return results;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (positive(values.x[i])) results.x[i] = ieee_div(values.x[i], divisor);
  return results;
}

// The values of the ids from `first` on, as their marks change them.
template <int N>
__device__ __noinline__ Values<N> penalised(Values<N> values, u32 marks, u32 first, Amounts amounts,
                                            Table table) {
  float counts[N];  // -1 for a token that is not in the history
#pragma unroll
  for (int i = 0; i < N; ++i) counts[i] = int(marks >> 4 * i & 15) - 1;
  if (marks & marks >> 1 & marks >> 2 & 0x22222222) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 mark = marks >> 4 * i & 15;
      if (mark < TABLED) continue;
      const Entry& entry = table.find(first + i);
      values.x[i] = ieee_add(values.x[i], entry.bias), counts[i] = mark & SEEN ? entry.count : -1;
    }
  }
  const Values<N> seen = repeated(values, amounts);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float fine = ieee_add(ieee_mul(amounts.frequency, counts[i]), amounts.presence);
    if (counts[i] >= 0) values.x[i] = ieee_add(seen.x[i], counts[i] > 0 ? -fine : 0);
  }
  return values;
}

struct Penalties {
  Bitmask mask;
  u32* allowed;  // laid out as a bitmask; null if nothing is banned
  Marks marks;   // null if there is no bias or penalty
  Table table;
  Amounts amounts;

  struct Fetched {
    u32 mask, allowed, marks;
  };

  __device__ bool active() const { return mask.active() || allowed || marks.words; }
  __device__ bool touches(u32 id) const { return mask.active() || allowed || marks.near(id); }

  __device__ Fetched fetch(u32 id) const {
    return {mask.fetch(id), allowed ? load_global(allowed + id / 32) : ~0u,
            marks.words ? load_global(&marks.word(id)) : 0};
  }

  template <int N>
  __device__ __forceinline__ void apply(Fetched fetched, u32 id, float* x) const {
    if (const u32 own = N == CHUNK ? fetched.marks : fetched.marks >> id % CHUNK * 4 & 15) {
      Values<N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values.x[i] = x[i];
      values = penalised(values, own, id, amounts, table);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = values.x[i];
    }
    if (const u32 word = fetched.mask & fetched.allowed; ~word) mask.apply<N>(word, id, x);
  }

  // Counts a generated token. One thread calls it.
  __device__ void count(u32 id) const {
    const int shift = id % CHUNK * 4;
    const u32 word = marks.word(id), mark = word >> shift & 15;
    u32 raised = max(mark, SEEN) + 1;
    if (mark >= TABLED) ++table.find(id).count;
    else if (raised == TABLED) table.insert({int(id), DIRECT_COUNT + 1, 0});
    if (raised >= TABLED) raised = TABLED | SEEN;
    marks.word(id) = word & ~(15u << shift);
    marks.add(id, raised);
  }
};
