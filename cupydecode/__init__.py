"""A language model's decode step, from its layers to its next token, as CuPy raw kernels."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import layers as layers
from ._beam_search import BeamResults, BeamSearch, Hypothesis
from ._beam_search.hypotheses import BeamHypotheses
from ._beam_search.reorder import reorder_beams
from ._beam_search.trie import TokenTrie
from ._blocks.attention_padding_mask import attention_padding_mask
from ._blocks.index_sample import index_sample
from ._blocks.save_output_dygraph import save_output_dygraph
from ._blocks.set_stop_value_multi_ends import set_stop_value_multi_ends
from ._constants import Status
from ._decoder import Completion, Decoder, DecoderState, Update
from ._decoder.token_bytes import TokenBytes
from ._grammar import Grammar
from ._params import BeamParams, SamplingParams
from ._pickles import register_moved_modules as _register_moved_modules
from ._runtime.capture import capture
from ._sample import Sample
from ._sample.probabilities import probabilities
from ._sample.sample import sample
from ._score import Score
from ._score.score import score

__version__ = "0.6.2"

__all__ = [
    "BeamHypotheses",
    "BeamParams",
    "BeamResults",
    "BeamSearch",
    "Completion",
    "Decoder",
    "DecoderState",
    "Grammar",
    "Hypothesis",
    "Sample",
    "SamplingParams",
    "Score",
    "Status",
    "TokenBytes",
    "TokenTrie",
    "Update",
    "attention_padding_mask",
    "capture",
    "index_sample",
    "probabilities",
    "reorder_beams",
    "sample",
    "save_output_dygraph",
    "score",
    "set_stop_value_multi_ends",
]

_register_moved_modules()
for _name in __all__:  # Pickles, reprs and help() then name no private module.
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__

if _TYPE_CHECKING:
    from . import distributed as distributed
    from . import hf as hf
    from . import plot as plot
    from . import testing as testing
else:

    def __getattr__(name: str) -> object:
        # These need torch, transformers, matplotlib or hypothesis, which are optional and slow.
        if name in ("distributed", "hf", "plot", "testing"):
            return _importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
