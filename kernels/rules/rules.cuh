// What a request's history means for its next token. Decoder and BeamSearch share all of it.
#pragma once
#include "core/ends.cuh"
#include "rules/penalties.cuh"

// A slot's list holds, in this order: end ids, bad words, the prompt, and a tail for its owner.
// Phrases lie end to end, and the last id of each carries the phrase's length above ID_BITS.
struct Rules {
  int end_count, bad_count, prompt_length, tail_count;
  int bias_count, ngram, min_new, max_new;
  int table_capacity;  // no more than this request can need, so that the table stays in cache
  Fines fines;
  bool marked;  // there is a bias or a penalty
};

// The memory behind the rules. A row is a slot of a Decoder, or a beam of a BeamSearch.
struct RuleStore {
  int* lists;     // by slot
  Entry* tables;  // by slot
  u32* marks;     // by row
  u32* touched;   // by row
  u32* allowed;   // by row
  int list_capacity, table_capacity;
  int padded_vocab;  // a whole number of slabs
};

// The prompt, then the output.
template <class Id>
struct History {
  const int* prompt;
  const Id* output;
  int prompt_length, output_length;

  __device__ int size() const { return prompt_length + output_length; }
  __device__ int operator[](int i) const {
    return i < prompt_length ? prompt[i] : output[i - prompt_length];
  }

  // Whether it ends with the `count` ids before `ids[end]`.
  template <class Ids>
  __device__ bool ends_with(const Ids& ids, int end, int count) const {
    if (count > size()) return false;
    for (int back = 1; back <= count; ++back)
      if ((*this)[size() - back] != ids[end - back] % (1u << ID_BITS)) return false;
    return true;
  }
};

__device__ __forceinline__ int phrase_length(int entry) { return u32(entry) >> ID_BITS; }

// The whole block calls this; `words` is a multiple of 4.
__device__ __forceinline__ void fill_words(u32* to, int words, u32 value) {
#pragma unroll 1
  for (int i = threadIdx.x; i < words / 4; i += blockDim.x)
    reinterpret_cast<uint4*>(to)[i] = {value, value, value, value};
}

// One row under one request's rules. The whole block calls the methods that write.
struct RuledRow {
  const Rules& rules;
  const RuleStore& store;
  i64 slot, row;

  __device__ int* list() const { return store.lists + slot * store.list_capacity; }
  __device__ const int* bad_words() const { return list() + rules.end_count; }
  __device__ const int* prompt() const { return bad_words() + rules.bad_count; }
  __device__ const int* tail() const { return prompt() + rules.prompt_length; }
  __device__ u32* allowed() const { return store.allowed + row * (store.padded_vocab / 32); }
  __device__ Entry* entries() const { return store.tables + slot * store.table_capacity; }
  __device__ Table table() const { return {entries(), u32(rules.table_capacity)}; }
  __device__ int slabs() const { return u32(store.padded_vocab) / SLAB; }

  __device__ Marks marks() const {
    return {store.marks + row * slabs() * (SLAB / CHUNK), store.touched + row * slabs()};
  }

  // Starts the loads that would otherwise wait for others. The whole block calls it.
  __device__ void prefetch_state() const {
    if (8 * threadIdx.x < rules.table_capacity) prefetch(entries() + 8 * threadIdx.x);
    if (threadIdx.x == 0) prefetch(list());
  }

  template <class Id>
  __device__ History<Id> history(const Id* output, int length) const {
    return {prompt(), output, rules.prompt_length, length};
  }

  __device__ bool ends(int token) const {
    return is_end_id(token, Array{(char*)list(), {sizeof(int)}, 0, sizeof(int), 'i'},
                     rules.end_count);
  }

  __device__ bool has_bans(int generated) const {
    return rules.ngram || rules.bad_count || (rules.end_count && generated < rules.min_new);
  }

  __device__ Penalties penalties(Bitmask mask, bool bans) const {
    return {mask, bans ? allowed() : nullptr, rules.marked ? marks() : Marks{}, table(),
            rules.fines};
  }

  // Takes in a new request: its list, then the biased ids, then the bits of their biases.
  __device__ void load(const int* upload) const {
    const int count = tail() + rules.tail_count - list();
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) list()[i] = upload[i];
#pragma unroll 1
    for (int i = threadIdx.x; i < rules.table_capacity; i += blockDim.x) entries()[i].id = -1;
    __syncthreads();
#pragma unroll 1
    for (int i = count + threadIdx.x; i < count + rules.bias_count; i += blockDim.x)
      table().insert({upload[i], 0, __uint_as_float(upload[i + rules.bias_count])});
    __syncthreads();
  }

  // Marks the biased ids, and the history as seen, without counts.
  template <class Id>
  __device__ void write_marks(const History<Id>& history) const {
    fill_words(marks().planes, store.padded_vocab / CHUNK, 0);
#pragma unroll 1
    for (int i = threadIdx.x; i < slabs(); i += blockDim.x) marks().touched[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < history.size(); i += blockDim.x) marks().add(history[i], SEEN);
#pragma unroll 1
    for (int i = threadIdx.x; rules.bias_count && i < rules.table_capacity; i += blockDim.x)
      if (const int id = entries()[i].id; id >= 0) marks().add(id, TABLED);
  }

  __device__ void reset_allowed(bool everything) const {
    fill_words(allowed(), store.padded_vocab / 32, everything ? ~0u : 0);
    __syncthreads();
  }

  // Bans what would complete a bad word, repeat an n-gram, or end the request too soon.
  template <class Id>
  __device__ void write_bans(const History<Id>& history) const {
    const auto ban = [&](u32 id) { atomicAnd(allowed() + id / 32, ~(1u << id % 32)); };
    if (history.output_length < rules.min_new && threadIdx.x < rules.end_count)
      ban(list()[threadIdx.x]);
    const int* words = bad_words();
#pragma unroll 1
    for (int i = threadIdx.x; i < rules.bad_count; i += blockDim.x)
      if (const int length = phrase_length(words[i]);
          length && history.ends_with(words, i, length - 1))
        ban(words[i] % (1u << ID_BITS));
    if (!rules.ngram) return;
#pragma unroll 1
    for (int i = rules.ngram - 1 + threadIdx.x; i < history.size(); i += blockDim.x)
      if (history.ends_with(history, i, rules.ngram - 1)) ban(history[i]);
  }
};
