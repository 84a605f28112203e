"""Gives a request that has a grammar its `Matcher`."""

from .._grammar import Block, Matcher, Vocabulary
from .._params import SamplingParams
from ..reference.thinking import Thinking


def matcher_for(
    params: SamplingParams,
    vocabulary: Vocabulary,
    thinking: Thinking | None,
    output: list[int],
    batch_size: int,
) -> Matcher:
    """Returns one that has followed `output`. `thinking` is the state after the prompt."""
    assert params.grammar is not None
    block = None
    if thinking:
        opener, missing = params.thinking_start, thinking.opens_until - thinking.length
        block = Block(list(opener[len(opener) - missing :]), params._closers, thinking.recent)
    matcher = Matcher(params.grammar, vocabulary, params.end_ids, block, batch_size)
    matcher.follow(output)
    if (index := matcher.first_refused()) is not None:
        raise ValueError(
            f"output_ids[{index}] is {output[index]}, which the grammar does not allow"
        )
    return matcher
