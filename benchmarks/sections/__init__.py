"""One module a table. Each has an empty `table()`, and `cells(peers)`, which measures it."""

from . import beams, blocks, cliffs, history, host, main, scoring, serving, shards, speculation

SECTIONS = {
    "main": main,
    "cliffs": cliffs,
    "beams": beams,
    "history": history,
    "scoring": scoring,
    "shards": shards,
    "serving": serving,
    "speculation": speculation,
    "blocks": blocks,
    "host": host,
}
