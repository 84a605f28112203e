"""The CUDA source files."""

import functools
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has kernels/ inside the package, and a checkout beside it.
DIRECTORY = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


@functools.cache
def all_sources() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(DIRECTORY.glob("*/*.cu*")))
