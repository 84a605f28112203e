"""The work on one rank, before and after `cupydecode.distributed` exchanges summaries of rows."""

from .draw import draw, listed_top_k, summarise_for_draw
from .records import Records
from .score import count_ahead, merge, summarise

__all__ = [
    "Records",
    "count_ahead",
    "draw",
    "listed_top_k",
    "merge",
    "summarise",
    "summarise_for_draw",
]
