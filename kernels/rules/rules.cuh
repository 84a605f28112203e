// The rules by which a request's history restricts and penalises its next token. Decoder and
// BeamSearch share all of this file.
#pragma once
#include "rules/bans.cuh"
#include "rules/penalties.cuh"

constexpr int BY_GRAMMAR = FOREVER + 1;  // as `bans_until`: decoder/load_masks.cu writes the bans

// A request's settings for those rules. A request that starts on another stream can leave a step
// with fields of two requests, so any mix of their fields must be safe to use.
struct Rules {
  int prompt_length, min_new, max_new, no_repeat_ngram_size;
  int end_count, bad_count;  // the number of ids in the slot's `end_ids` and `bad_words`
  // Once `forced_until` tokens are generated, no more are forced. Once `bans_until` are, no id has
  // a temporary ban.
  int forced_until, bans_until;
  int table_capacity;  // only what this request can need, so that the table stays in cache
  PenaltyValues penalty_values;
  bool marked, biased;  // whether there is a bias or a penalty, and whether there is a bias
  bool has_permanent_bans;      // whether some ids are banned for the whole request

  __device__ bool bans_by_history() const { return bans_until == FOREVER; }
  __device__ bool bans_by_position() const { return bans_until >= FOREVER; }
  __device__ bool has_temporary_bans(int generated) const { return generated < bans_until; }
};

// The global memory that the rules use. Some arrays have a part for each slot, and some for each
// row of logits. A row is a slot of a Decoder, or a beam of a BeamSearch.
struct RuleStore {
  // Each slot has its prompt and a Decoder's output here. Each later position holds the token that
  // is forced there, or -1.
  int* ids;
  int* end_ids;    // per slot
  int* bad_words;  // per slot: Phrases of two ids or more
  u32* always_allowed;  // per slot: a bitmap of all ids but those banned for the whole request
  HashEntry* tables;   // per slot
  u32* marks;      // per row: Marks::planes
  u32* marked_shares;    // per row: Marks::marked_shares
  u32* allowed;    // per row: `always_allowed`, without the ids that are temporarily banned
  int id_capacity, table_capacity, vocab_size;
  int padded_vocab;  // `vocab_size`, rounded up to a whole number of slabs
};

// One row's parts of the RuleStore, with its request's Rules. The whole block calls the methods
// that write.
struct RowRules {
  const Rules& rules;
  const RuleStore& store;
  i64 slot, row;

  __device__ int slabs() const { return u32(store.padded_vocab) / SLAB; }
  __device__ int words() const { return u32(store.padded_vocab) / 32; }
  __device__ int* ids() const { return store.ids + slot * store.id_capacity; }
  __device__ int* end_ids() const { return store.end_ids + slot * MAX_END_IDS; }
  __device__ int* bad_words() const { return store.bad_words + slot * MAX_PHRASE_IDS; }
  __device__ TokenBitmap bitmap(u32* all, i64 index) const {
    return {all + index * words(), u32(store.vocab_size)};
  }
  __device__ TokenBitmap always_allowed() const { return bitmap(store.always_allowed, slot); }
  __device__ TokenBitmap allowed() const { return bitmap(store.allowed, row); }
  __device__ HashEntry* entries() const { return store.tables + slot * store.table_capacity; }
  __device__ HashTable table() const { return {entries(), u32(rules.table_capacity)}; }

  __device__ Marks marks() const {
    return {.planes = store.marks + row * slabs() * (SLAB / CHUNK),
            .marked_shares = store.marked_shares + row * slabs()};
  }

  // Prefetches state whose loads would otherwise have to wait for other loads. The whole block
  // calls this.
  __device__ void prefetch_state() const {
    if (8 * threadIdx.x < rules.table_capacity) prefetch(entries() + 8 * threadIdx.x);
    if (threadIdx.x == 0) prefetch(end_ids()), prefetch(marks().planes);
  }

  __device__ bool is_end_id(int token) const {
    bool found = false;
    for (int i = 0; i < rules.end_count; ++i) found |= end_ids()[i] == token;
    return found;
  }

  // Returns the id that generated token n is forced to be, or -1.
  __device__ int forced(int n) const {
    const int index = rules.prompt_length + n;
    if (n >= rules.forced_until || index >= store.id_capacity) return -1;
    const u32 id = ids()[index];
    return id < store.vocab_size ? int(id) : -1;
  }

  // Returns the bitmap of allowed ids after `generated` tokens, or null if nothing is banned.
  __device__ const u32* bans(int generated) const {
    if (rules.has_temporary_bans(generated)) return allowed().words;
    return rules.has_permanent_bans ? always_allowed().words : nullptr;
  }

  __device__ PenaltyEdits penalties(Bitmask mask, const u32* bans) const {
    return {.mask = mask,
            .allowed = bans,
            .marks = rules.marked ? marks() : Marks{},
            .table = table(),
            .penalty_values = rules.penalty_values};
  }

  // Rebuilds the marks. It marks the biased ids, and marks the history's ids as seen without
  // counting them.
  __device__ void write_marks(const History& history) const {
    fill_words(marks().planes, store.padded_vocab / CHUNK, 0);
#pragma unroll 1
    for (int i = threadIdx.x; i < slabs(); i += blockDim.x) marks().marked_shares[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < history.size(); i += blockDim.x)
      if (const u32 id = history[i]; id < store.vocab_size) marks().add(id, MARK_SEEN);
#pragma unroll 1
    for (int i = threadIdx.x; rules.biased && i < rules.table_capacity; i += blockDim.x)
      if (const u32 id = entries()[i].id; id < store.vocab_size) marks().add(id, MARK_IN_TABLE);
  }

  // Bans the ids that would complete a bad word, repeat an n-gram, or end the request too soon.
  __device__ void add_bans(const History& history, TokenBitmap to) const {
    if (history.size() - rules.prompt_length < rules.min_new && threadIdx.x < rules.end_count)
      to.ban(end_ids()[threadIdx.x]);
    const Phrases phrases{bad_words()};
#pragma unroll 1
    for (int i = threadIdx.x; i < rules.bad_count; i += blockDim.x)
      if (const PhraseId id = phrases.at(i);
          id.last() && history.ends_with(phrases, i, id.before()))
        to.ban(id.id());
    if (rules.no_repeat_ngram_size) ban_repeats(history, rules.no_repeat_ngram_size - 1, to);
  }

  // Writes the whole bitmap of the ids that may follow `history`.
  __device__ void write_bans(const History& history, TokenBitmap to) const {
    if (rules.has_permanent_bans) {
#pragma unroll 1
      for (int i = threadIdx.x; i < words() / 4; i += blockDim.x)
        reinterpret_cast<uint4*>(to.words)[i] = reinterpret_cast<uint4*>(always_allowed().words)[i];
    } else {
      fill_words(to.words, words(), ~0u);
    }
    __syncthreads();
    add_bans(history, to);
  }
};
