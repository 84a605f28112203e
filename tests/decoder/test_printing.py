"""How a `Decoder` and the results print, and the sizes that can be read back."""

from xml.etree import ElementTree

import numpy as np
import pytest

import cupydecode as cd

from ..support.decoding import HOST, greedy, while_capturing


def with_outputs(backend, outputs, pieces=None, max_length=200):
    size = 1000 if pieces is None else len(pieces)
    sizes = {"vocab_size": size, "max_length": max_length, "token_bytes": pieces}
    decoder = cd.Decoder(len(outputs), **sizes, like=backend.like)
    decoder.start_many(range(len(outputs)), [[0]] * len(outputs), output_ids=outputs)
    return decoder


def output_cells(decoder):
    """The last column, as a browser would show it. The terminal's must be the same."""
    cells = [cell.text for cell in ElementTree.fromstring(decoder._repr_html_()).iter("code")][1:]
    _, headings, *lines, _ = repr(decoder).splitlines()
    assert [line[headings.index("output") :] for line in lines] == cells
    return cells


def test_the_table_has_each_slot_that_is_in_use(backend):
    decoder = cd.Decoder(12, vocab_size=3, max_length=9, like=backend.like)
    title = f"Decoder(12, vocab_size=3, max_length=9, device={backend.place.device!r})"
    assert repr(decoder) == f"{title}\nSlots: 12 idle."
    assert "<table" not in decoder._repr_html_()

    stops = [{}, {"end_ids": 2}, {"max_new_tokens": 2}, {"stop_sequences": [[2, 2]]}, {}, {}]
    prompts = [[], [1], [1, 1], [1], [1], [1]]
    decoder.start_many([0, 1, 2, 3, 7, 11], prompts, [greedy(**each) for each in stops])
    logits = np.tile(np.float32([0, 1, 2]), (12, 1))
    logits[11] = np.nan
    decoder.cancel(7)
    for _ in range(3):
        decoder.step(backend.put(logits))
    assert repr(decoder).splitlines() == [
        title,
        "slot  state              prompt  generated  output",
        "   0  running                 0          3  [2, 2, 2]",
        "   1  end                     1          1  [2]",
        "   2  length                  2          2  [2, 2]",
        "   3  stop                    1          2  [2, 2]",
        "   7  cancelled               1          0  []",
        "  11  error: NAN_LOGITS       1          0  []",
        "Slots: 1 running, 4 ended, 1 failed, 6 idle.",
    ]
    assert output_cells(decoder)[:2] == ["[2, 2, 2]", "[2]"]


def test_token_text_stays_text():
    texts = ["<script>a</script>&amp;", "$x$ \\(y\\)", "a\n\t\x1b[31m\x00", "\u202e  é ", "'\""]
    pieces = cd.TokenBytes([*map(str.encode, texts), b"\xc3", b""], special={6: b"<end>"})
    decoder = with_outputs(HOST, [[token] for token in range(7)], pieces)
    assert output_cells(decoder) == [*map(repr, texts), "'\ufffd'", "'<end>'"]
    markup = decoder._repr_html_()
    assert "<script" not in markup and "$" not in markup and markup.isprintable()
    assert "tex2jax_ignore" in ElementTree.fromstring(markup).get("class")


def test_a_long_output_shows_its_end(backend):
    pieces = [b"a", b"z", b"\x00" * 5000, *(bytes([byte]) for byte in "語".encode())]
    outputs = [[0] * 9000 + [1], [2, 1], [3, 4, 5] * 30, [0] * 58]
    assert output_cells(with_outputs(backend, outputs, pieces, max_length=10_000)) == [
        "..." + repr("a" * 57 + "z"),
        "..." + repr("\x00" * 14 + "z"),
        "..." + repr("語" * 21),
        repr("a" * 58),
    ]
    (ids,) = output_cells(with_outputs(backend, [range(150)]))
    assert ids == f"[..., {', '.join(map(str, range(138, 150)))}]"


def test_many_slots_take_few_lines_and_few_reads(backend, monkeypatch):
    slots = 500 if backend.name == "emulator" else 65_536
    decoder = cd.Decoder(slots, vocab_size=2, max_length=4, like=backend.like)
    decoder.start_many(range(100, 400), [[1]] * 300, output_ids=[[0, 1]] * 300)
    reads, download = [], backend.place.download
    monkeypatch.setattr(backend.place, "download", lambda each: reads.append(1) or download(each))
    *lines, summary = repr(decoder).splitlines()
    assert len(reads) <= 5
    assert [line.split()[0] for line in lines[2:]] == [str(slot) for slot in range(100, 116)]
    assert summary == (
        f"Slots: 300 running, {slots - 300:,} idle. The table has the first 16 that are not idle."
    )


def test_printing_leaves_a_capture_valid(device):
    decoder, logits = with_outputs(device, [[5]]), device.put(np.zeros((1, 1000), np.float32))
    out, drawn, shown = decoder.step(logits), cd.sample(logits), []

    def work():
        shown.extend([repr(decoder), decoder._repr_html_(), repr(decoder.state), repr(drawn)])
        decoder.step(logits, out=out)

    while_capturing(device, work)
    assert all("during CUDA graph capture" in each for each in shown[:2])
    assert all(f"[1] on {device.place.device}>" in each for each in shown[2:])
    assert "running" in repr(decoder)


def test_printing_does_not_take_what_poll_would_report(backend):
    decoder = with_outputs(backend, [[5]])
    (token,) = backend.get(decoder.step(backend.put(np.zeros((1, 1000), np.float32))))
    assert output_cells(decoder) == [f"[5, {token}]"]
    assert decoder.poll(wait=True)[0].tokens == [token]


def test_results_have_all_of_their_text_but_not_all_of_their_ids():
    ids, logprobs, text = list(range(99)), [-1.0] * 99, "many words\n" * 50
    top, status = [{0: -1.0}] * 99, cd.Status.NAN_LOGITS
    fields = (
        "tokens=[0, 1, 2, 3, 4, 5, ..., 96, 97, 98] (99 ids), finish_reason='error', "
        f"text={text!r}, status=NAN_LOGITS, sum(logprobs)=-99"
    )
    assert repr(cd.Completion(ids, "error", status, logprobs, top, text)) == f"Completion({fields})"
    update = cd.Update(3, ids, logprobs, top, text, "error", status)
    assert repr(update) == f"Update(slot=3, {fields})"


def test_large_arrays_print_as_their_shapes(backend):
    assert repr(with_outputs(backend, [[5, 6], []]).state) == (
        "DecoderState(batch_size=2, max_length=200, lengths=[2, 0], last_tokens=[6, 0], "
        "running=[True, True])"
    )
    device = backend.place.device
    assert f"lengths=<int32 [17] on {device}>" in repr(with_outputs(backend, [[]] * 17).state)
    search = cd.BeamSearch(1, beam_width=2, vocab_size=3, max_length=99, like=backend.like)
    assert repr(search.results()) == (
        f"BeamResults(tokens=<int64 [1, 2, 99] on {device}>, lengths=[[0, 0]], "
        "scores=[[-inf, -inf]], counts=[0], cum_logprobs=[[-inf, -inf]], "
        f"logprobs=<float32 [1, 2, 99] on {device}>)"
    )


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (cd.Decoder, {"top_logprobs": 2, "max_drafts": 4}),
        (cd.BeamSearch, {"beam_width": 2, "max_new_tokens": 4}),
    ],
)
def test_the_sizes_are_read_only_attributes(kind, own):
    sizes = {"batch_size": 3, "vocab_size": 5, "max_length": 7, "pad_id": -1, **own}
    built = kind(**sizes, like=HOST.like)
    for name, size in sizes.items():
        assert getattr(built, name) == size
        with pytest.raises(AttributeError):
            setattr(built, name, 1)
