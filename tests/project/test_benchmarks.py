"""The parts of benchmarks/ that need no GPU: inputs, output checks, peers and the report."""

import dataclasses

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")

from benchmarks import inputs  # noqa: E402
from benchmarks.checks import BeamCheck, DrawCheck, WrongOutput  # noqa: E402
from benchmarks.measure import measure  # noqa: E402
from benchmarks.peers import torch_routes  # noqa: E402
from benchmarks.plot import save_plot  # noqa: E402
from benchmarks.report import markdown  # noqa: E402
from benchmarks.results import Cell, Outcome, Table  # noqa: E402
from benchmarks.sections import settings, shapes  # noqa: E402
from benchmarks.tasks import Drawn, Filters, Job, Task  # noqa: E402
from cupydecode import BeamParams, BeamSearch  # noqa: E402


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(inputs, "DEVICE", "cpu")
    torch.manual_seed(0)


def accepts(check, *output):
    try:
        check(*output)
    except WrongOutput:
        return False
    return True


def test_widening_keeps_the_row_and_adds_from_its_lower_half():
    rows = inputs.recorded()[:2]
    wide = inputs.resized(rows, 60_001)
    assert wide.shape == (2, 60_001)
    assert torch.equal(wide[:, :49_152], rows)
    assert (wide[:, 49_152:] <= rows.median(1, keepdim=True).values).all()
    assert torch.equal(inputs.resized(rows, 1024), rows[:, :1024])


def test_both_forms_of_a_mask_agree():
    bitmask, banned = inputs.sparse_mask(50, 100, 10)
    bits = np.unpackbits(bitmask.numpy().view(np.uint8), axis=1, bitorder="little")
    assert (bits.sum(1) == 10).all()
    assert np.array_equal(bits[:, :100], ~banned.numpy())


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        (Filters(), [0, 1, 2, 3, 4]),
        (Filters(temperature=0.0), [1]),
        (Filters(top_k=2), [1, 3]),
        (Filters(top_k=3), [0, 1, 3, 4]),  # Either of two equal tokens may be the third.
        (Filters(top_p=0.7), [1, 3]),
        (Filters(top_k=2, top_p=0.6), [1]),
        (Filters(temperature=0.5, top_p=0.7), [1]),
        (Filters(min_p=0.3), [1, 3]),
    ],
)
def test_the_draw_check_accepts_exactly_the_kept_set(filters, kept):
    logits = torch.tensor([[0.1, 0.5, 0.05, 0.25, 0.1, 0.0]]).log()
    check = DrawCheck(Task(Job("", (filters,)), [logits]))
    assert [t for t in range(-1, 7) if accepts(check, Drawn(torch.tensor([t])))] == kept


def test_the_draw_check_sees_masks_and_logprobs():
    logits = torch.randn(1, 40)
    task = Task(Job("", (Filters(),), allowed=2, logprobs=True), [logits])
    check, logs = DrawCheck(task), logits.log_softmax(1)
    passed = [accepts(check, Drawn(torch.tensor([t]), logs[:, t])) for t in range(40)]
    assert passed == (~task.banned[0]).tolist()
    token = passed.index(True)
    assert not accepts(check, Drawn(torch.tensor([token]), logs[:, token] + 0.01))


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_peers_pass_the_check(library):
    peer = torch_routes
    if library == "transformers":
        peer = pytest.importorskip("benchmarks.peers.transformers_routes")
    mixed = Filters(0.7, top_k=5, top_p=0.9), Filters(top_k=1), Filters(top_p=0.5)
    logits = inputs.recorded()[:, :500]
    for filters in [mixed, *zip(mixed), (Filters(0.0),), (Filters(min_p=0.1),)]:
        task = Task(Job("", filters), [logits])
        for route in peer.routes(task).values():
            DrawCheck(task)(Drawn(route(logits)))


def test_the_beam_check_follows_a_search_and_rejects_a_wrong_step():
    params = BeamParams(end_ids=5, repetition_penalty=1.2, no_repeat_ngram_size=2)
    prompts = torch.tensor([[0, 1, 0], [2, 2, 3]])
    search = BeamSearch(2, beam_width=3, vocab_size=6, max_length=32, like=prompts)
    for slot, prompt in enumerate(prompts):
        search.start(slot, prompt, params)
    check = BeamCheck(prompts, 3, params)
    *steps, last = torch.randn(6, 6, 6) - torch.tensor([0, 0, 0, 0, 0, 9])
    for logits in steps:
        check(logits, *search.step(logits))
    tokens, parents = search.step(last)
    assert not accepts(check, last, (tokens + 1) % 6, parents)


def test_rows_with_different_settings_have_different_names():
    names = [each.name for each in (*settings._DRAWS, *settings._DISTRIBUTIONS, *shapes._SETTINGS)]
    assert len(set(names)) == len(names)
    assert {"sample: top-k 1,000, top-p 0.9", "top-k 1,000, no top-p"} <= set(names)


def test_a_call_is_timed_only_if_it_works():
    def reject(output):
        raise WrongOutput(f"got {output}")

    def clock(call):
        return Outcome(2.0)

    assert measure(abs, clock=clock) == Outcome(2.0)
    assert measure(abs, reject, clock) == Outcome(error="WrongOutput: got 0")
    assert measure(lambda n: 1 / n, clock=clock).error.startswith("ZeroDivisionError")


def test_the_report_marks_misses_losses_and_failures(tmp_path):
    routes = {"slow": Outcome(9.0), "quick": Outcome(5.0, eager=True), "bad": Outcome(error="no")}
    cells = [
        Cell("job", "B=1", Outcome(4.0), Outcome(2.0), 2.5, {"FlashInfer": routes}),
        Cell("job", "B=8", Outcome(6.0), Outcome(2.0), 2.5, {"FlashInfer": routes}),
    ]
    table = Table("Title", "Note.", cells, every_peer=True)
    lines = markdown("A card.", [table]).splitlines()
    assert "| job | 4.0 / 2.0 = 2.00 (2.5) | 6.0 / 2.0 = 3.00 (2.5) **MISS** **LOSES** |" in lines
    assert "| ↳ FlashInfer | 5.0 eager [1] | 5.0 eager [1] |" in lines
    assert "- [1] `quick`" in lines
    assert "- Failed: FlashInfer `bad` at job, B=1 and 1 more: no" in lines
    assert not table.failed

    table.cells.append(dataclasses.replace(cells[0], row="other", ours=Outcome(error="wrong")))
    assert table.failed
    assert "- Failed: cupydecode at other, B=1: wrong" in markdown("A card.", [table])
    save_plot(table, "A card", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
