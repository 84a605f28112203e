"""One module for each table. `table()` gives the empty table, and `cells(peers)` measures it."""

import importlib
from types import ModuleType

SECTIONS = (
    "main",
    "shapes",
    "settings",
    "audio",
    "own_rule",
    "hard",
    "beams",
    "hard_beams",
    "scoring",
    "shards",
    "serving",
    "speculation",
    "blocks",
    "host",
    "first_calls",
)


def section(name: str) -> ModuleType:
    """Sections import cupydecode, so they are loaded only after `--checkout` has chosen one."""
    return importlib.import_module(f".{name}", __name__)
