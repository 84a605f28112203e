// Loads a starting request's rules into its slot, from the buffer that `Upload` in
// cupydecode/_requests/gpu.py sends.
#pragma once
#include "rules/rules.cuh"

// All the requests that one launch starts. Block n takes header n, which holds offsets into `lists`
// and `ids`.
struct Upload {
  const char* headers;
  const int* lists;
  const int* ids;
};

// The part of a request's header that Decoder and BeamSearch share.
struct RequestHeader {
  i64 ids_offset, lists_offset;
  int slot, prompt_length, generated, min_new_tokens, max_new, no_repeat_ngram_size, table_capacity;
  float repetition_penalty, frequency_penalty, presence_penalty;
  bool may_raise_logits, marked, has_allowed_ids;
};

// A list of ints in the upload. The block's threads share the work of each method.
struct IntList {
  const int* values;
  int count;

  template <class F>
  __device__ void for_each(F visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) visit(i, values[i]);
  }

  template <class T>
  __device__ void copy_to(T* to) const {
    for_each([&](int i, int value) { reinterpret_cast<int*>(to)[i] = value; });
  }

  // Calls `visit(key, value)` for a list that holds all its keys and then all their values.
  template <class F>
  __device__ void for_each_pair(F visit) const {
    IntList{values, count / 2}.for_each([&](int i, int key) { visit(key, values[count / 2 + i]); });
  }
};

// Reads lists that are stored one after another, each preceded by its length.
struct ListReader {
  const int* at;

  __device__ IntList next() {
    const IntList list{at + 1, *at};
    at += 1 + list.count;
    return list;
  }
};

// Fills the parts of the store that belong to the slot, but not those that belong to its rows, and
// returns the request's Rules. The whole block calls this.
__device__ __forceinline__ Rules load_rules(const RuleStore& store, const Upload& upload,
                                            const RequestHeader& a) {
  ListReader lists{upload.lists + a.lists_offset};
  const IntList end_ids = lists.next(), bad_words = lists.next(), bad_ids = lists.next();
  const IntList allowed_ids = lists.next(), forced = lists.next(), bias = lists.next();

  u32 forced_until = 0;
  forced.for_each_pair([&](int n, int) {
    if (n < a.max_new) forced_until = max(forced_until, u32(n + 1));
  });
  const int bans_until = a.no_repeat_ngram_size || bad_words.count ? FOREVER
                         : end_ids.count                           ? a.min_new_tokens
                                                                   : 0;
  const Rules rules{.prompt_length = a.prompt_length,
                    .min_new = a.min_new_tokens,
                    .max_new = a.max_new,
                    .no_repeat_ngram_size = a.no_repeat_ngram_size,
                    .end_count = end_ids.count,
                    .bad_count = bad_words.count,
                    .forced_until = forced.count ? int(block_max(forced_until)) : 0,
                    .bans_until = bans_until,
                    .table_capacity = a.table_capacity,
                    .penalty_values = {.repetition = a.repetition_penalty,
                                       .frequency = a.frequency_penalty,
                                       .presence = a.presence_penalty,
                                       .may_raise_logits = a.may_raise_logits},
                    .marked = a.marked,
                    .biased = bias.count > 0,
                    .has_permanent_bans = a.has_allowed_ids || bad_ids.count};
  const RowRules row_rules{.rules = rules, .store = store, .slot = a.slot, .row = 0};
  int* output = row_rules.ids() + a.prompt_length;

  IntList{upload.ids + a.ids_offset, a.prompt_length + a.generated}.copy_to(row_rules.ids());
  end_ids.copy_to(row_rules.end_ids());
  bad_words.copy_to(row_rules.bad_words());
#pragma unroll 1
  for (int n = a.generated + threadIdx.x; n < rules.forced_until; n += blockDim.x) output[n] = -1;
#pragma unroll 1
  for (int i = threadIdx.x; i < a.table_capacity; i += blockDim.x) row_rules.entries()[i].id = -1;
  if (rules.has_permanent_bans)
    fill_words(row_rules.always_allowed().words, row_rules.words(), a.has_allowed_ids ? 0 : ~0u);
  __syncthreads();

  forced.for_each_pair([&](int n, int id) {
    if (n >= a.generated && n < a.max_new) output[n] = id;
  });
  bias.for_each_pair([&](int id, int bits) {
    row_rules.table().insert({.id = id, .count = 0, .bias = __uint_as_float(bits)});
  });
  allowed_ids.for_each([&](int, int id) { row_rules.always_allowed().allow(id); });
  __syncthreads();
  bad_ids.for_each([&](int, int id) { row_rules.always_allowed().ban(id); });
  __syncthreads();
  return rules;
}
