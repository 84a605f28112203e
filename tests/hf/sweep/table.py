"""Writes the list of models that the package ships, which `model_types.read` reads."""

from ..compare import _replay

model_types = _replay.model_types
_OPENING = """\
# The models that replay from a graph, for each release of transformers that was swept.
# `python -m tests.hf.sweep` writes the installed release's column. Do not edit it by hand.
# A composite model's type is followed by its decoder's. "-" means that the release lacks the model.
"""


def update(path, release, results, classes=None):
    """Replaces one release's results: all of them, or only those of the classes that are named."""
    swept = dict(model_types.read(path))
    old = swept.get(release, {}) if classes else {}
    swept[release] = {k: v for k, v in old.items() if k.class_name not in classes} | results
    releases = sorted(swept)
    rows = [["class", "type", *(".".join(map(str, each)) for each in releases)]]
    for key in sorted({key for results in swept.values() for key in results}):
        types = "/".join(dict.fromkeys([key.model_type, key.decoder_type]))
        rows.append([key.class_name, types, *(_cell(swept[each], key) for each in releases)])
    # With fixed widths, a long new name changes no other line.
    widths = [48, 48, *[19] * len(releases)]
    lines = (" ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
    path.write_text(_OPENING + "".join(lines))
    model_types.read.cache_clear()


def _cell(results, key):
    if key not in results:
        return model_types.ABSENT
    if (support := results[key]) is None:
        return model_types.FAILED
    return ",".join([model_types.PASSED, *(k for k, is_on in support._asdict().items() if is_on)])
