"""One module a table. Each has an empty `table()`, and `cells(peers)`, which measures it."""

import importlib
from types import ModuleType

SECTIONS = (
    "main",
    "shapes",
    "settings",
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
    """Imported late, once it is settled which cupydecode is timed."""
    return importlib.import_module(f".{name}", __name__)
