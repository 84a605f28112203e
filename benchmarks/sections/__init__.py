"""One module a table. Each has an empty `table()`, and `cells(peers)`, which measures it."""

from . import beams, blocks, cliffs, history, host, main

SECTIONS = {
    "main": main,
    "cliffs": cliffs,
    "beams": beams,
    "history": history,
    "blocks": blocks,
    "host": host,
}
