"""Translates logits processors into a request's parameters.

The kernels act last and in a fixed order. So they take the longest tail of the list that they
know and that is in their order, and what comes before it runs in torch.
"""

import math
from typing import Any

import numpy as np
import torch
import transformers as tf

from .._params import BeamParams, SamplingParams
from ._grammar_processor import GrammarProcessor, Tokens
from ._replay.call import GenerateCall, id_list, is_stock

_BIAS = "sequence_bias length_1_bias multi_token_biases prepared_bias_variables"
_PENALTY = "penalty prompt_ignore_length logits_indices cu_seq_lens_q"
_FILTER = "filter_value min_tokens_to_keep"
# Each type has a place in the kernels' order, the attributes that it may have, and a case in
# `Rules._translate_one`.
_KNOWN = {
    tf.SequenceBiasLogitsProcessor: (0, _BIAS),
    tf.RepetitionPenaltyLogitsProcessor: (1, _PENALTY),
    tf.NoRepeatNGramLogitsProcessor: (2, "ngram_size"),
    tf.NoBadWordsLogitsProcessor: (2, f"bad_word_ids {_BIAS}"),
    tf.MinLengthLogitsProcessor: (2, "min_length eos_token_id"),
    tf.MinNewTokensLengthLogitsProcessor: (2, "prompt_length_to_skip min_new_tokens eos_token_id"),
    tf.ForcedBOSTokenLogitsProcessor: (3, "bos_token_id"),
    tf.ForcedEOSTokenLogitsProcessor: (3, "max_length eos_token_id"),
    tf.SuppressTokensLogitsProcessor: (4, "suppress_tokens"),
    tf.SuppressTokensAtBeginLogitsProcessor: (4, "begin_suppress_tokens begin_index"),
    GrammarProcessor: (4, "_fields _tokens _calls"),
    tf.TemperatureLogitsWarper: (5, "temperature"),
    tf.TopKLogitsWarper: (6, f"top_k {_FILTER}"),
    tf.TopPLogitsWarper: (7, f"top_p {_FILTER}"),
    tf.MinPLogitsWarper: (8, f"min_p {_FILTER}"),
    tf.LogitNormalization: (9, ""),
}


def needs_torch(call: GenerateCall) -> bool:
    """Says whether it is clear, even before the prefill, that torch must see each step."""
    unknown = any(type(each) not in _KNOWN for each in call.processors)
    return unknown or bool(call.criteria.in_torch) or call.wants("scores") or call.wants("logits")


class Rules:
    """Holds the `params` and `prompts` for the kernels, and the processors that stay `in_torch`."""

    def __init__(self, call: GenerateCall, prompts: Any, logits: Any) -> None:
        self._call = call
        self.like = logits.new_empty(0)  # This gives the device, and keeps no logits alive.
        self.vocab_size: int = logits.shape[-1]
        self.max_new_tokens = call.criteria.max_new_tokens
        self.prompt_length: int = prompts.shape[1]
        self.end_ids = self._in_vocabulary(call.criteria.end_ids)
        # The model gets this id for a row that has ended, so it must have an embedding.
        self.input_pad_id = (self._in_vocabulary([call.pad_id]) or [0])[0]

        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            if (id_ := max(id_list(getattr(call.config, name)), default=0)) >= self.vocab_size:
                raise ValueError(f"{name} is {id_}, but the model has {self.vocab_size} tokens")

        processors = list(call.processors)
        self.user_code = call.user_code(p for p in processors if type(p) is not GrammarProcessor)
        # The kernels read a processor's settings once, but the user's code may change them later.
        given = call.given_processors() if self.user_code else []
        self._may_change = {id(each) for each in given if type(each) is not GrammarProcessor}
        try:
            # Only torch writes out whole rows of scores.
            taken = self._translate([] if call.wants("scores") else processors, prompts)
        except (TypeError, ValueError):  # Only torch takes this value, or it is past a limit.
            taken = self._translate([], prompts)
        if self.grammar_tokens and taken < len(processors):
            # Only the processor itself can allow an end id again that an earlier one has banned.
            after = [*map(type, reversed(processors))].index(GrammarProcessor)
            taken = self._translate(processors[len(processors) - after :], prompts)
        self.in_torch = tf.LogitsProcessorList(processors[: len(processors) - taken])
        self.needs_scores = bool(self.in_torch) or call.wants("scores")
        if self.needs_scores and call.num_beams > 1:
            if self._fields.get("normalize"):  # The kernel would also normalise before its edits.
                self._translate([], prompts)
                self.in_torch = tf.LogitsProcessorList(processors)
            self.params = self._params(normalize="never")

    @property
    def min_steps(self) -> int:
        """The call is sure to generate this many tokens."""
        if self._call.criteria.in_torch:
            return 1
        return int(self.params.min_new_tokens) if self.end_ids else self.max_new_tokens

    def bitmask(self, step: int) -> Any:
        """Returns the mask of `begin_suppress_tokens` at the one step that has it, or else None."""
        if step != self.masked_step:
            return None
        ids = np.arange(-(-self.vocab_size // 32) * 32)
        words = np.packbits(np.isin(ids, self._masked, invert=True), bitorder="little")
        return torch.from_numpy(words.view(np.int32)).to(self.like.device)

    def _translate(self, processors: list[Any], prompts: Any) -> int:
        """Takes processors from the end of the list, and returns how many."""
        self.prompts, self.masked_step = prompts, -1
        self._fields: dict[str, Any] = {}
        self.grammar_tokens: Tokens | None = None  # This is set if the decoder has a grammar.
        self._masked: list[int] = []
        self._suppressed: list[int] = []
        taken: list[type] = []
        for each in reversed(processors):
            if (kind := type(each)) not in _KNOWN or kind in taken or id(each) in self._may_change:
                break
            place, attributes = _KNOWN[kind]
            in_order = not taken or place <= _KNOWN[taken[-1]][0]
            if not (in_order and is_stock(each, kind, attributes)):
                break
            if (fields := self._translate_one(each)) is None:
                break
            self._fields |= fields
            taken.append(kind)
        self.params = self._params()
        return len(taken)

    def _params(self, **more: Any) -> Any:
        config, fields = self._call.config, self._fields | more
        fields |= {"end_ids": self.end_ids, "max_new_tokens": self.max_new_tokens}
        fields["bad_words"] = fields.get("bad_words", []) + [[id_] for id_ in self._suppressed]
        if self._call.num_beams == 1:
            fields.setdefault("temperature", float(bool(config.do_sample)))
            return SamplingParams(**fields)
        for name in ("length_penalty", "early_stopping"):
            if (value := getattr(config, name)) is not None:
                fields[name] = value
        return BeamParams(**fields)

    def _translate_one(self, processor: Any) -> dict[str, Any] | None:
        """Returns the parameters that do the processor's work, or None if the kernels cannot."""
        match type(processor):
            case tf.SequenceBiasLogitsProcessor:
                biases = processor.sequence_bias
                if any(len(ids) > 1 or ids[0] >= self.vocab_size for ids in biases):
                    return None
                return {"logit_bias": {ids[0]: bias for ids, bias in biases.items()}}
            case tf.RepetitionPenaltyLogitsProcessor:
                return self._penalty(processor)
            case tf.NoRepeatNGramLogitsProcessor:
                return {"no_repeat_ngram_size": processor.ngram_size}
            case tf.NoBadWordsLogitsProcessor:
                return self._bad_words(list(processor.sequence_bias))
            case tf.MinLengthLogitsProcessor:
                return self._min_length(processor.min_length, processor.eos_token_id)
            case tf.MinNewTokensLengthLogitsProcessor:
                length = processor.prompt_length_to_skip + processor.min_new_tokens
                return self._min_length(length, processor.eos_token_id)
            case tf.ForcedBOSTokenLogitsProcessor:
                return self._force(1, id_list(processor.bos_token_id))
            case tf.ForcedEOSTokenLogitsProcessor:
                return self._force(processor.max_length - 1, id_list(processor.eos_token_id))
            case tf.SuppressTokensLogitsProcessor:
                self._suppressed = self._in_vocabulary(id_list(processor.suppress_tokens))
                return {}
            case tf.SuppressTokensAtBeginLogitsProcessor:
                self._masked = id_list(processor.begin_suppress_tokens)
                self.masked_step = processor.begin_index - self.prompt_length
                return {}
            case tf.LogitNormalization:
                return {"normalize": "after"} if self._call.num_beams > 1 else {}
            case kind if kind is GrammarProcessor:
                return self._grammar(processor)
            case kind if kind.__name__.endswith("Warper"):
                # The temperature and the filters have the names of our own parameters.
                fields = dict(vars(processor))
                is_default = fields.pop("filter_value", -math.inf) == -math.inf
                is_default &= fields.pop("min_tokens_to_keep", 1) == 1
                return fields if is_default and self._call.config.do_sample else None
        return None

    def _grammar(self, processor: Any) -> dict[str, Any] | None:
        own_end_ids = self._in_vocabulary(id_list(self._call.config.eos_token_id))
        if self._call.num_beams > 1 or not own_end_ids or {*own_end_ids} != {*self.end_ids}:
            return None
        self.grammar_tokens = processor._tokens
        return dict(processor._fields)

    def _penalty(self, processor: Any) -> dict[str, Any] | None:
        ignored = np.array(id_list(processor.prompt_ignore_length) or [0])
        if ignored.any():
            # An id of -1 is not penalised. But a ban that reads the prompt must see the real id.
            bans_read_prompt = "no_repeat_ngram_size" in self._fields or any(
                len(word) > 1 for word in self._fields.get("bad_words", [])
            )
            bans_read_prompt |= bool(self._fields.get("thinking_start"))
            fits = len(ignored) in (1, len(self.prompts)) and ignored.max() <= self.prompt_length
            if bans_read_prompt or not fits:
                return None
            hidden = np.arange(self.prompt_length) < ignored[:, None]
            self.prompts = np.where(hidden, -1, self.prompts)
        return {"repetition_penalty": processor.penalty}

    def _bad_words(self, words: list[Any]) -> dict[str, Any] | None:
        if any(max(word) >= self.vocab_size for word in words):
            return None
        # Releases of transformers differ on a word whose prefix is the whole sequence so far.
        longer = [word for word in words if len(word) > max(self.prompt_length, 1)]
        if any((self.prompts == word[: self.prompt_length]).all(1).any() for word in longer):
            return None
        return {"bad_words": words}

    def _min_length(self, length: int, end_ids: Any) -> dict[str, Any] | None:
        if {*self._in_vocabulary(id_list(end_ids))} != {*self.end_ids}:
            return None
        least = max(length - self.prompt_length, self._fields.get("min_new_tokens", 0))
        return {"min_new_tokens": min(least, self.max_new_tokens)}

    def _force(self, position: int, ids: list[int]) -> dict[str, Any] | None:
        step = position - self.prompt_length
        if not 0 <= step < self.max_new_tokens:
            return {}
        if self.grammar_tokens:
            return None
        # transformers suppresses after it forces, whereas in the kernels a forced token wins.
        if len(ids) != 1 or ids[0] in self._suppressed + self._masked * (step == self.masked_step):
            return None
        return {"forced_tokens": {step: ids[0]} | self._fields.get("forced_tokens", {})}

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        return [id_ for id_ in ids if 0 <= id_ < self.vocab_size]
