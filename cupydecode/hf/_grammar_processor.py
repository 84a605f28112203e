"""A `Grammar` as a logits processor."""

import functools
import weakref
from typing import Any

import numpy as np
import torch
import transformers

from .._decoder.grammars import matcher_for
from .._decoder.token_bytes import token_table
from .._grammar import Grammar, Vocabulary, fill_masks, vocabulary_of
from .._params import SamplingParams
from .._params.readers import grammar as read_grammar
from ..reference.thinking import Thinking
from ._replay.call import id_list, running_calls
from ._token_bytes import token_bytes


class Tokens:
    """What processors keep of a tokenizer. Those with the same one share it, and so a graph."""

    def __init__(self, tokenizer: Any) -> None:
        self.bytes = token_bytes(tokenizer)
        self.count, self.end_id = len(tokenizer), tokenizer.eos_token_id

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def vocabulary(self, size: int) -> Vocabulary:
        return vocabulary_of(tuple(token_table(self.bytes, size).plain))


_TOKENS: weakref.WeakKeyDictionary[Any, Tokens] = weakref.WeakKeyDictionary()


class GrammarProcessor(transformers.LogitsProcessor):  # type: ignore[misc]
    """Makes each sequence that ``generate`` returns follow a grammar.

    Pass it in ``logits_processor``. It works in plain ``generate``, and under `enable` its masks
    are made while the model runs. One object serves any number of calls.

    Parameters
    ----------
    grammar : Grammar
    tokenizer
        One that `token_bytes` takes.
    thinking_start, thinking_end : int or ids, optional
        As in `SamplingParams`. The grammar then starts after the block of thinking that is open at
        the prompt's end, or that the model opens first.
    """

    def __init__(
        self, grammar: Grammar, tokenizer: Any, *, thinking_start: Any = (), thinking_end: Any = ()
    ) -> None:
        self._fields = {"thinking_start": thinking_start, "thinking_end": thinking_end}
        checked = SamplingParams(grammar=read_grammar(grammar, "grammar"), **self._fields)
        self._fields = {name: getattr(checked, name) for name in (*self._fields, "grammar")}
        known = _TOKENS.get(tokenizer) if hasattr(tokenizer, "get_vocab") else None
        is_current = known and (known.count, known.end_id) == (
            len(tokenizer),
            tokenizer.eos_token_id,
        )
        self._tokens = _TOKENS[tokenizer] = known if known and is_current else Tokens(tokenizer)
        self._calls: dict[int, _Call] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Returns `scores` with -inf for each id that the grammar does not allow next."""
        # The ids cannot tell one call from the next, since a prompt may be the last call's result.
        running = running_calls()  # A draft model's call runs inside the main one.
        if len(running) > 1 and _has_assistant_tokenizer(running[-1]):
            return scores  # These are another vocabulary's. The main model checks the drafts.
        config, ids = running[-1]["generation_config"] if running else None, input_ids.cpu().numpy()
        call = self._calls.get(id(config))
        if not (call and call.is_continued_by(ids, may_go_back=config is not None)):
            if config is not None:
                weakref.finalize(config, self._calls.pop, id(config), None)
            call = self._calls[id(config)] = self._new_call(config, ids, scores.shape[-1])
        return call.mask(ids, scores)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": {}}

    def __repr__(self) -> str:
        return f"GrammarProcessor({self._fields['grammar']})"

    def _new_call(self, config: Any, prompts: Any, vocab_size: int) -> "_Call":
        given = id_list(config and config.eos_token_id) or id_list(self._tokens.end_id)
        if not (end_ids := [each for each in given if 0 <= each < vocab_size]):
            raise ValueError("GrammarProcessor needs an end id: pass eos_token_id to generate")
        params = SamplingParams(**self._fields, end_ids=end_ids)
        has_beams = config is not None and (config.num_beams or 1) > 1
        return _Call(params, self._tokens.vocabulary(vocab_size), prompts, has_beams)


def _has_assistant_tokenizer(variables: Any) -> bool:
    return variables.get("generation_mode_kwargs", {}).get("assistant_tokenizer") is not None


class _Call:
    """Has a matcher for each row of one call. Beams and rejected drafts make those go back."""

    def __init__(
        self, params: SamplingParams, vocabulary: Vocabulary, prompts: Any, has_beams: bool
    ) -> None:
        self._prompts, self._length, self._has_beams = prompts.copy(), 0, has_beams
        self._end_ids, self._words = list(params.end_ids), vocabulary.words
        self._matchers = []
        for prompt in prompts:
            thinking = Thinking.after_prompt(prompt, params, ()) if params._needs_markers else None
            self._matchers.append(matcher_for(params, vocabulary, thinking, [], len(prompts)))

    def is_continued_by(self, ids: Any, may_go_back: bool) -> bool:
        is_next = may_go_back or ids.shape[1] == self._length + 1
        return is_next and np.array_equal(ids[:, : self._prompts.shape[1]], self._prompts)

    def mask(self, ids: Any, scores: Any) -> Any:
        self._length, matchers = ids.shape[1], self._matchers
        for matcher, output in zip(
            matchers, ids[:, self._prompts.shape[1] :].tolist(), strict=True
        ):
            matcher.follow(output)
        words = np.empty((len(ids), self._words), np.int32)
        fill_masks([(matcher, row) for row, matcher in enumerate(matchers)], words)
        for row, matcher in enumerate(matchers):
            if matcher.error and not self._has_beams:
                raise ValueError(f"the grammar failed in row {row}: {matcher.error}")
            # Such a row is padding after a stop, a dead beam or a rejected draft.
            words[row, -4] |= matcher.first_refused() is not None

        masks = torch.from_numpy(words.view(np.uint8)).to(scores.device)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=scores.device)
        banned = (masks[..., None] & bits).flatten(1) == 0
        may_end = ~banned[:, -4 * 32, None]
        must_end = may_end & banned[:, : -4 * 32].all(1, keepdim=True)
        ends = scores[:, self._end_ids].masked_fill(~may_end, -torch.inf)
        # If nothing else can follow, the text ends even before min_new_tokens.
        ends = ends.masked_fill(must_end & ends.isneginf().all(1, keepdim=True), 0)
        scores = scores.masked_fill(banned[:, : scores.shape[1]], -torch.inf)
        scores[:, self._end_ids] = ends
        if not self._has_beams and (stuck := scores.isneginf().all(1).nonzero().tolist()):
            raise ValueError(f"row {stuck[0][0]} has no token left that its grammar allows")
        return scores
