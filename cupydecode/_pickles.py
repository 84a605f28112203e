"""Let pickles from earlier releases open, although the private modules that they name have moved.

New pickles name only public modules. tests/released/ holds a pickle of each earlier format.
"""

import sys

from ._beam_search import hypotheses, trie
from ._runtime import numpy_arrays

_MOVED = {
    "cupydecode._beam_hypotheses": hypotheses,
    "cupydecode._runtime.places": numpy_arrays,
    "cupydecode._trie": trie,
}


def register_moved_modules() -> None:
    sys.modules.update(_MOVED)
