// What a request's history means for its next token. Decoder and BeamSearch share all of it.
#pragma once
#include "rules/bans.cuh"
#include "rules/penalties.cuh"

constexpr int FOREVER = 2 * MAX_LENGTH;  // tokens

// Each field is safe to use beside any other request's, which a start on another stream may cause.
struct Rules {
  int prompt_length, min_new, max_new, ngram;
  int end_count, bad_count;  // ids in the slot's `end_ids` and `bad_words`
  // From these generated tokens on, none is forced, and no id is banned only for now.
  int forced_until, bans_until;
  int table_capacity;  // no more than this request can need, so that the table stays in cache
  PenaltyValues penalty_values;
  bool marked, biased;  // there is a bias or a penalty; a bias
  bool restricted;      // some ids are banned for good

  __device__ bool bans_by_history() const { return bans_until == FOREVER; }
  __device__ bool has_temporary_bans(int generated) const { return generated < bans_until; }
};

// The memory behind the rules. A row is a slot of a Decoder, or a beam of a BeamSearch.
struct RuleStore {
  // By slot. The prompt and a Decoder's output, then the forced tokens where they will go, or -1.
  int* ids;
  int* end_ids;    // by slot
  int* bad_words;  // by slot: Phrases of two ids or more
  u32* permitted;  // by slot: all but the ids that are banned for good
  Entry* tables;   // by slot
  u32* marks;      // by row
  u32* touched;    // by row
  u32* allowed;    // by row: `permitted`, less the ids that are banned for now
  int id_capacity, table_capacity, vocab_size;
  int padded_vocab;  // a whole number of slabs
};

// One row under one request's rules. The whole block calls the methods that write.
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
  __device__ TokenBitmap permitted() const { return bitmap(store.permitted, slot); }
  __device__ TokenBitmap allowed() const { return bitmap(store.allowed, row); }
  __device__ Entry* entries() const { return store.tables + slot * store.table_capacity; }
  __device__ HashTable table() const { return {entries(), u32(rules.table_capacity)}; }

  __device__ Marks marks() const {
    return {.planes = store.marks + row * slabs() * (SLAB / CHUNK),
            .touched = store.touched + row * slabs()};
  }

  // Starts the loads that would otherwise wait for others. The whole block calls it.
  __device__ void prefetch_state() const {
    if (8 * threadIdx.x < rules.table_capacity) prefetch(entries() + 8 * threadIdx.x);
    if (threadIdx.x == 0) prefetch(end_ids()), prefetch(marks().planes);
  }

  __device__ bool is_end_id(int token) const {
    bool found = false;
    for (int i = 0; i < rules.end_count; ++i) found |= end_ids()[i] == token;
    return found;
  }

  // What generated token n must be, or -1.
  __device__ int forced(int n) const {
    const int index = rules.prompt_length + n;
    if (n >= rules.forced_until || index >= store.id_capacity) return -1;
    const u32 id = ids()[index];
    return id < store.vocab_size ? int(id) : -1;
  }

  // The bitmap for the token after `generated` ones, or null if it bans nothing.
  __device__ const u32* bans(int generated) const {
    if (rules.has_temporary_bans(generated)) return allowed().words;
    return rules.restricted ? permitted().words : nullptr;
  }

  __device__ PenaltyEdits penalties(Bitmask mask, const u32* bans) const {
    return {.mask = mask,
            .allowed = bans,
            .marks = rules.marked ? marks() : Marks{},
            .table = table(),
            .penalty_values = rules.penalty_values};
  }

  // Marks the biased ids, and the history as seen, without counts.
  __device__ void write_marks(const History& history) const {
    fill_words(marks().planes, store.padded_vocab / CHUNK, 0);
#pragma unroll 1
    for (int i = threadIdx.x; i < slabs(); i += blockDim.x) marks().touched[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < history.size(); i += blockDim.x)
      if (const u32 id = history[i]; id < store.vocab_size) marks().add(id, MARK_SEEN);
#pragma unroll 1
    for (int i = threadIdx.x; rules.biased && i < rules.table_capacity; i += blockDim.x)
      if (const u32 id = entries()[i].id; id < store.vocab_size) marks().add(id, MARK_IN_TABLE);
  }

  // Bans what would complete a bad word, repeat an n-gram, or end the request too soon.
  __device__ void add_bans(const History& history, TokenBitmap to) const {
    if (history.size() - rules.prompt_length < rules.min_new && threadIdx.x < rules.end_count)
      to.ban(end_ids()[threadIdx.x]);
    const Phrases phrases{bad_words()};
#pragma unroll 1
    for (int i = threadIdx.x; i < rules.bad_count; i += blockDim.x)
      if (const PhraseId id = phrases.at(i);
          id.last() && history.ends_with(phrases, i, id.before()))
        to.ban(id.id());
    if (rules.ngram) ban_repeated_ngrams(history, rules.ngram - 1, to);
  }

  // The whole bitmap for the token after `history`.
  __device__ void write_bans(const History& history, TokenBitmap to) const {
    if (rules.restricted) {
#pragma unroll 1
      for (int i = threadIdx.x; i < words() / 4; i += blockDim.x)
        reinterpret_cast<uint4*>(to.words)[i] = reinterpret_cast<uint4*>(permitted().words)[i];
    } else {
      fill_words(to.words, words(), ~0u);
    }
    __syncthreads();
    add_bans(history, to);
  }
};
