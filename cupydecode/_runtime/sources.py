"""The CUDA source files."""

import functools
import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has kernels/ inside the package, and a checkout beside it.
DIRECTORY = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


@functools.cache
def all_sources() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(DIRECTORY.glob("*/*.cu*")))


@functools.cache
def source_with_headers(file: str) -> str:
    """The text of a file in kernels/, and of all that it includes."""
    texts: dict[str, str] = {}
    wanted = [file]
    while wanted:
        if (name := wanted.pop()) not in texts:
            texts[name] = (DIRECTORY / name).read_text("utf-8")
            wanted += re.findall(r'^#include "(.+)"', texts[name], re.M)
    return "\n".join(texts.values())
