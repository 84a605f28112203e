// Puts each new request in its slot, with one block for each. It erases only as much of the slot as
// the previous request wrote.
#include "decoder/state.cuh"
#include "rules/request_header.cuh"

// A Decoder request's header. `own_lists_offset` is the offset of its own lists: the stop
// sequences, the Automaton, the thinking's opener, closers and wrap-up, the distinct ids of the
// output's window with their counts, and DRY's settings and breakers.
struct DecoderHeader {
  RequestHeader common;
  i64 own_lists_offset;
  u64 seed, dry_address;
  double temperature, top_p, min_p;
  int top_k, logprobs, window;
  Thinking thinking;
  bool has_grammar;
};

struct DecoderStartArgs {
  DecoderState state;
  Upload upload;
};

// Replaces the slot's history with `ids`. The logprobs of its generated tokens are unknown.
__device__ __forceinline__ void write_history(const DecoderState& s, i64 slot, IntList ids,
                                              int prompt_length, bool logprobs) {
  const i64 first = slot * s.max_length;
  const int stale = s.lengths[slot], stale_ids = min(s.prompt_lengths[slot] + stale, s.max_length);
  const IntList output{ids.values + prompt_length, ids.count - prompt_length};
#pragma unroll 1
  for (int i = threadIdx.x; i < max(stale_ids, ids.count); i += blockDim.x)
    s.history[first + i] = i < ids.count ? ids.values[i] : s.pad_id;
#pragma unroll 1
  for (int i = threadIdx.x; i < max(stale, output.count); i += blockDim.x) {
    const bool given = i < output.count;
    s.tokens[first + i] = given ? output.values[i] : s.pad_id;
    s.records.logprobs[first + i] = given && logprobs ? NOT_A_NUMBER : 0;
  }
#pragma unroll 1
  for (i64 i = first * s.top_count + threadIdx.x; i < (first + stale) * s.top_count;
       i += blockDim.x)
    s.records.top_tokens[i] = -1, s.records.top_logprobs[i] = -INF;
}

// Writes the marks of the ids in the penalty window, whose generated ones `counts` lists. With DRY,
// the ids before the window need marks too. The whole block calls this.
__device__ __forceinline__ void mark_history(const RowRules& row_rules, const History& history,
                                             int window, IntList counts, bool has_dry) {
  const int first = max(history.size() - window, 0);
  row_rules.write_marks({.stored = history.stored + first, .stored_count = history.size() - first});
  __syncthreads();
  const PenaltyEdits edits = row_rules.penalties({}, nullptr);
  counts.for_each_pair([&](int id, int times) { edits.add_count(id, times); });
  __syncthreads();
  IntList{history.stored, has_dry ? first : 0}.for_each([&](int, u32 id) {
    if (id < row_rules.store.vocab_size && !edits.marks.of(id)) edits.marks.add(id, MARK_DRY);
  });
}

// The whole block calls this.
__device__ __forceinline__ void start_dry(const DecoderState& s, int slot, u64 address,
                                          IntList settings, IntList breakers, History history,
                                          Marks marks) {
  if (threadIdx.x == 0) s.dry.addresses[slot] = address;
  __syncthreads();
  const Dry dry = s.dry_of(slot);
  settings.copy_to(dry.words);
  fill_words(dry.breakers().words, dry.bitmap_words, 0);
  __syncthreads();
  breakers.for_each([&](int, int id) { dry.breakers().allow(id); });
  __syncthreads();
  write_dry_table(dry, history, 0, marks);
}

__global__ void __launch_bounds__(512, 2)
    decoder_start(const GRID_CONSTANT DecoderStartArgs args) {
  await_earlier_kernels();
  const DecoderState& s = args.state;
  const auto& header = reinterpret_cast<const DecoderHeader*>(args.upload.headers)[blockIdx.x];
  const RequestHeader& a = header.common;
  const int slot = a.slot;
  ListReader lists{args.upload.lists + header.own_lists_offset};
  const IntList stops = lists.next(), automaton = lists.next();
  const IntList opener = lists.next(), closers = lists.next(), wrap_up = lists.next();
  const IntList counts = lists.next(), dry_settings = lists.next(), breakers = lists.next();

  write_history(s, slot, {args.upload.ids + a.ids_offset, a.prompt_length + a.generated},
                a.prompt_length, header.logprobs);
  stops.copy_to(s.stops_of(slot));
  automaton.copy_to(s.automata + slot);
  opener.copy_to(s.markers_of(slot));
  closers.copy_to(s.markers_of(slot) + MAX_THINKING_IDS);
  wrap_up.copy_to(s.markers_of(slot) + 2 * MAX_THINKING_IDS);

  Rules rules = load_rules(s.store, args.upload, a);
  if (header.has_grammar) rules.bans_until = BY_GRAMMAR;
  const RowRules row_rules{.rules = rules, .store = s.store, .slot = slot, .row = slot};
  const History history{.stored = row_rules.ids(), .stored_count = a.prompt_length + a.generated};
  const bool has_dry = dry_settings.count;
  if (rules.marked) mark_history(row_rules, history, header.window, counts, has_dry);
  if (has_dry)
    start_dry(s, slot, header.dry_address, dry_settings, breakers, history, row_rules.marks());
  if (rules.has_temporary_bans(a.generated)) row_rules.write_bans(history, row_rules.allowed());

  if (threadIdx.x) return;
  const Filters filters = Filters::normalised(header.temperature, header.top_k, header.top_p,
                                              header.min_p, s.vocab_size);
  const bool has_strings = automaton.count, has_grammar = header.has_grammar;
  const bool has_budget = opener.count && header.thinking.budget < FOREVER;
  const bool has_matchers = stops.count || has_strings || opener.count || has_grammar;
  const bool follows_history = rules.bans_by_history() || header.window < FOREVER || has_dry;
  const bool peaks_are_upper_bounds =
      rules.marked && !rules.penalty_values.may_raise_logits && filters.uses_short_list();
  s.requests[slot] = {.seed = header.seed,
                      .rules = rules,
                      .filters = filters,
                      .thinking = header.thinking,
                      .logprobs = header.logprobs,
                      .stop_count = stops.count,
                      .window = header.window,
                      .has_strings = has_strings,
                      .has_grammar = has_grammar,
                      .has_dry = has_dry,
                      .has_matchers = has_matchers,
                      .is_guided = has_budget || has_grammar,
                      .follows_history = follows_history,
                      .peaks_are_upper_bounds = peaks_are_upper_bounds};
  if (has_grammar) s.grammars.loaded[slot] = {.generated = -1};
  s.prompt_lengths[slot] = a.prompt_length, s.lengths[slot] = a.generated;
  s.last_tokens[slot] = history.size() ? history[history.size() - 1] : s.pad_id;
  s.running[slot] = true, s.finish[slot] = FINISH_RUNNING, s.status[slot] = STATUS_OK;
}
