// Bias, penalties and bans as the Edits of a Row (row/row.cuh), with no dense table of counts.
//
// Each token has a 4-bit code, called its mark, which is nearly always 0:
//
//   0        untouched
//   1        in the prompt only
//   2 to 11  generated mark - 1 times
//   12, 13   as 0 and 1, for a token that DRY may apply to (rules/dry.cuh)
//   14, 15   see the hash table; 15 if the penalties see it
//
// The table holds the few tokens that have a bias, or have had a count too large for a mark.
#pragma once
#include "core/hash.cuh"
#include "row/row.cuh"

constexpr u32 MARK_SEEN = 1, MARK_DRY = MAX_MARK_COUNT + 2, MARK_IN_TABLE = MARK_DRY + 2;
static_assert((MARK_IN_TABLE | MARK_SEEN) == 15);

// Returns how often a token that is not in the table was generated.
__device__ __forceinline__ int generated_count(u32 mark) {
  return mark && mark < MARK_DRY ? mark - MARK_SEEN : 0;
}

// One row's marks, stored as four bit planes.
struct Marks {
  u32* planes;   // the four words of EditBits::planes, for each share in each slab
  u32* marked_shares;  // a word for each slab, with a bit for each share that has marks in it

  __device__ static u32 group(u32 id) { return id / SLAB * 32 + id / CHUNK % 32; }
  __device__ static u32 bit(u32 id) { return id / CHUNK_STRIDE % LANE_CHUNKS * CHUNK + id % CHUNK; }

  // `share_planes` loads the marks of an id's share in its slab. A scan first asks `any_in_share`
  // whether there are any, to save memory traffic.
  __device__ uint4 share_planes(u32 id) const {
    return load_global((const uint4*)planes + group(id));
  }
  __device__ bool any_in_share(u32 id) const {
    return load_global(marked_shares + id / SLAB) >> group(id) % 32 & 1;
  }

  // Sets bits of a token's mark. Several threads may call this at once.
  __device__ void add(u32 id, u32 bits) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (bits >> i & 1) atomicOr(planes + 4 * group(id) + i, 1u << bit(id));
    atomicOr(marked_shares + id / SLAB, 1u << group(id) % 32);
  }

  __device__ u32 of(u32 id) const { return EditBits{.planes = share_planes(id)}.mark(bit(id)); }

  // Changes a token's mark. Threads may change different tokens at once.
  __device__ void replace(u32 id, u32 mark, u32 new_mark) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if ((mark & ~new_mark) >> i & 1) atomicAnd(planes + 4 * group(id) + i, ~(1u << bit(id)));
    add(id, new_mark & ~mark);
  }
};

// A token's entry in the HashTable.
struct HashEntry {
  int id;  // negative if the entry is free
  int count;
  float bias;
};

// A hash table with open addressing. It is never full, and an id that is looked up is always
// present. The loops are bounded anyway, since a request that starts on another stream may be
// refilling the table.
struct HashTable {
  HashEntry* entries;
  u32 capacity;

  __device__ HashEntry& find(int id) const {
    u32 index = hash_home(id, capacity);
#pragma unroll 1
    for (u32 remaining = capacity; entries[index].id != id && remaining; --remaining)
      index = hash_next(index, capacity);
    return entries[index];
  }

  // Inserts an id that is not yet present. Threads may insert different ids at once.
  __device__ void insert(HashEntry entry) const {
    u32 index = hash_home(entry.id, capacity);
#pragma unroll 1
    for (u32 remaining = capacity; atomicCAS(&entries[index].id, -1, entry.id) != -1 && remaining;
         --remaining)
      index = hash_next(index, capacity);
    entries[index].count = entry.count, entries[index].bias = entry.bias;
  }
};

// A request's repetition, frequency and presence penalties.
struct PenaltyValues {
  float repetition, frequency, presence;
  int may_raise_logits;  // whether these or a bias might make a logit larger, or NaN

  __device__ float apply_repetition(float x) const {
    return int(__float_as_uint(x)) > 0 ? ieee_div(x, repetition) : ieee_mul(x, repetition);
  }
};

// How drafts change what a token's mark says.
struct CountChange {
  int by;         // how many more times the token was generated
  bool has_left;  // whether the penalty window has lost it, if its count is now 0
};

// Applies the bias and the penalties to a marked token's logit.
__device__ __forceinline__ float apply_mark(float x, u32 mark, int id, HashTable table,
                                            PenaltyValues penalty_values, CountChange change) {
  int count = mark - 1 + change.by;
  if (mark >= MARK_DRY) {
    count = change.by, change.has_left |= !(mark & MARK_SEEN);
    if (mark >= MARK_IN_TABLE) {
      const HashEntry& entry = table.find(id);
      x = ieee_add(x, entry.bias), count += entry.count;
    }
  }
  if (change.has_left && !count) return x;
  x = penalty_values.apply_repetition(x);
  return count ? ieee_add(x, -ieee_add(ieee_mul(penalty_values.frequency, count),
                                       penalty_values.presence))
               : x;
}

__device__ __noinline__ float penalised(float x, u32 mark, int id, HashTable table,
                                        PenaltyValues penalty_values) {
  return apply_mark(x, mark, id, table, penalty_values, {});
}

// The Edits that apply a grammar's mask, a request's bans, its bias and its penalties.
struct PenaltyEdits {
  Bitmask mask;
  const u32* allowed;  // laid out as a bitmask; null if nothing is banned
  Marks marks;         // its pointers are null if there is no bias or penalty
  HashTable table;
  PenaltyValues penalty_values;

  __device__ bool active() const { return mask.count >= 0 || allowed || marks.planes; }

  template <int Chunks>
  __device__ __forceinline__ EditBits fetch(u32 first) const {
    EditBits edit{};
    if (marks.planes && (Chunks == 1 || marks.any_in_share(first))) {
      const uint4 all = marks.share_planes(first);
      const u32 skip = Chunks == LANE_CHUNKS ? 0 : Marks::bit(first);
      edit.planes = {all.x >> skip, all.y >> skip, all.z >> skip, all.w >> skip};
    }
    edit.banned = mask.fetch<Chunks>(first).banned;
    if (allowed) {
#pragma unroll
      for (int i = 0; i < Chunks; ++i)
        edit.banned |= u8(~load_global((const u8*)allowed + first / CHUNK + 32 * i)) << i * CHUNK;
    }
    return edit;
  }

  __device__ float unmarked_value(float x) const { return x; }
  __device__ bool may_raise_logits() const { return penalty_values.may_raise_logits; }

  __device__ float marked_value(float x, u32 mark, int id) const {
    return mark == MARK_SEEN ? penalty_values.apply_repetition(x)
                             : penalised(x, mark, id, table, penalty_values);
  }

  // Records that a token was generated `times` more times. Threads may record different tokens at
  // once.
  __device__ void add_count(int id, int times) const {
    const u32 mark = marks.of(id);
    const int count = generated_count(mark) + times;
    const bool is_in_table = mark >= MARK_IN_TABLE || count > MAX_MARK_COUNT;
    if (mark >= MARK_IN_TABLE) table.find(id).count += times;
    else if (is_in_table) table.insert({.id = id, .count = count, .bias = 0});
    marks.replace(id, mark, is_in_table ? MARK_IN_TABLE | MARK_SEEN : MARK_SEEN + count);
  }

  // Records that the penalty window has lost `times` of a token's generated occurrences, and all
  // in the prompt. If none is left, its mark becomes `left`. Threads may record different tokens at
  // once.
  __device__ void remove_count(int id, int times, u32 left) const {
    const u32 mark = marks.of(id);
    if (mark < MARK_IN_TABLE)
      marks.replace(id, mark, generated_count(mark) > times ? mark - times : left);
    else if (!(table.find(id).count -= times)) marks.replace(id, mark, MARK_IN_TABLE);
  }
};
