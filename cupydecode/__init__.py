"""Everything between a model's logits and its next input, as CuPy raw kernels."""

from ._attention_padding_mask import attention_padding_mask
from ._beam_hypotheses import BeamHypotheses
from ._beam_search import BeamSearch, Hypothesis
from ._constants import Status
from ._decoder import Completion, Decoder
from ._index_sample import index_sample
from ._params import BeamParams, SamplingParams
from ._reorder_beams import reorder_beams
from ._save_output_dygraph import save_output_dygraph
from ._set_stop_value_multi_ends import set_stop_value_multi_ends
from ._trie import TokenTrie

__all__ = [
    "BeamHypotheses",
    "BeamParams",
    "BeamSearch",
    "Completion",
    "Decoder",
    "Hypothesis",
    "SamplingParams",
    "Status",
    "TokenTrie",
    "attention_padding_mask",
    "index_sample",
    "reorder_beams",
    "save_output_dygraph",
    "set_stop_value_multi_ends",
]
