"""Interoperation with torch: autograd, graph breaks, and tensor subclasses without storage."""

import contextlib

import pytest

import cupydecode as cd

from ..support.sources import run_python

torch = pytest.importorskip("torch")


def written_arrays_and_call(call, device):
    """The arrays that `call` writes, and a function that makes the call."""
    ids = [torch.ones(2, dtype=torch.int64, device=device) for _ in range(3)]
    table, out = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device)
    grid, flags = table.long(), ids[0] == 0
    if call == "sample":
        result = cd.sample(table, logprobs="raw", top_logprobs=1)
        again = lambda: cd.sample(table, logprobs="raw", top_logprobs=1, out=result)  # noqa: E731
        return list(vars(result).values()), again
    if call == "score":
        scored = cd.score(table, ids[0], entropy=True)
        again = lambda: cd.score(table, ids[0], entropy=True, out=scored)  # noqa: E731
        return [scored.logprobs, scored.entropy], again
    if call.startswith("Decoder."):
        decoder = cd.Decoder(2, vocab_size=2, max_length=4, max_drafts=1, like=table)
        decoder.start(0, [0])
        state = [decoder.state.last_tokens, decoder.state.lengths]
        return {
            "Decoder.start": (state, lambda: decoder.start(1, [0])),
            "Decoder.step": ([*state, ids[0]], lambda: decoder.step(table, out=ids[0])),
            "Decoder.verify": (state, lambda: decoder.verify(table.expand(2, 2, 2), grid[:, :1])),
        }[call]
    if call == "BeamSearch.step":
        search = cd.BeamSearch(1, beam_width=2, vocab_size=2, max_length=4, like=table)
        search.start(0, [0])
        return ids[:2], lambda: search.step(table, out=tuple(ids[:2]))
    if call == "BeamHypotheses.init":
        pool = cd.BeamHypotheses(like=table)
        pool.reshape(1, 1, 1)
        return [pool.output_ids_tgt, pool.log_probs, pool.is_done], lambda: pool.init(0)
    return {
        "index_sample": ([out], lambda: cd.index_sample(table, grid, out=out)),
        "reorder_beams": ([table], lambda: cd.reorder_beams(table, ids[0], 2)),
        "save_output_dygraph": ([grid], lambda: cd.save_output_dygraph(grid, *ids)),
        "set_stop_value_multi_ends": (
            [ids[0], flags, ids[2]],
            lambda: cd.set_stop_value_multi_ends(ids[0], flags, ids[1], [0], ids[2]),
        ),
        "attention_padding_mask": (
            [out],
            lambda: cd.attention_padding_mask(table, grid, pad_id=0, mask_value=0, out=out),
        ),
    }[call]


CALLS = [
    "sample",
    "score",
    "Decoder.start",
    "Decoder.step",
    "Decoder.verify",
    "BeamSearch.step",
    "BeamHypotheses.init",
    "index_sample",
    "reorder_beams",
    "save_output_dygraph",
    "set_stop_value_multi_ends",
    "attention_padding_mask",
]


@pytest.mark.parametrize("call", CALLS)
def test_autograd_sees_every_write(torch_device, call):
    written, write = written_arrays_and_call(call, torch_device)
    weight = torch.ones((), device=torch_device, requires_grad=True)
    losses = [(weight * array).sum() for array in written]
    write()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_tensors_can_be_written(torch_device):
    with torch.inference_mode():
        out = cd.Sample(torch.zeros(1, dtype=torch.int64, device=torch_device))
    cd.sample(torch.tensor([[0.0, 1]], device=torch_device), temperature=0, out=out)
    assert out.tokens.tolist() == [1]


@contextlib.contextmanager
def tensor_subclass(kind, tensor):
    if kind == "AsyncCollectiveTensor":
        from torch.distributed._functional_collectives import AsyncCollectiveTensor

        yield AsyncCollectiveTensor(tensor)
    elif kind == "FakeTensor":
        yield torch._subclasses.FakeTensorMode().from_tensor(tensor)
    else:
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        try:
            yield DTensor.from_local(tensor, DeviceMesh(tensor.device.type, [0]), [Shard(0)])
        finally:
            torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("name", ["logits", "top_k"])
@pytest.mark.parametrize(
    ("kind", "advice"),
    [("DTensor", "full_tensor"), ("AsyncCollectiveTensor", "wait"), ("FakeTensor", "plain dense")],
)
def test_a_tensor_without_memory_is_refused(torch_device, kind, advice, name):
    arguments = {"logits": torch.zeros(3, 4), "top_k": torch.ones(3, dtype=torch.int64)}
    arguments = {key: each.to(torch_device)[1:] for key, each in arguments.items()}
    with (
        tensor_subclass(kind, arguments[name]) as tensor,
        pytest.raises(TypeError, match=rf"^{name} \({kind}\).*{advice}"),
    ):
        cd.sample(**arguments | {name: tensor})


def test_a_call_inside_vmap_is_refused(torch_device):
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(lambda row: cd.sample(row).tokens)(torch.zeros(2, 3, device=torch_device))


def compiled(function):
    """`function` under torch.compile, and a list that gains each graph that is traced."""
    graphs = []
    torch.compiler.reset()
    return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph), graphs


@pytest.mark.parametrize("call", CALLS)
def test_a_call_is_at_most_one_graph_break(torch_device, call):
    _, write = written_arrays_and_call(call, torch_device)

    def around(x):
        x = x * 2
        write()
        return x + 1

    function, graphs = compiled(around)
    for _ in range(2):
        assert function(torch.ones(1)).tolist() == [3]
    assert len(graphs) <= 2


def test_poll_is_one_graph_break(torch_device):
    logits = torch.eye(1, 2, device=torch_device)
    decoder = cd.Decoder(1, vocab_size=2, max_length=8, like=logits)
    decoder.start(0, [0], cd.SamplingParams(temperature=0))

    def around(x):
        x = x * 2
        updates = decoder.poll(wait=True)
        return x + 1, updates

    function, graphs = compiled(around)
    for _ in range(3):
        decoder.step(logits)
        result, (update,) = function(torch.ones(1))
        assert (result.tolist(), update.tokens) == ([3], [0])
    assert len(graphs) == 2


def test_compiled_code_gets_the_same_results(torch_device):
    def draw(x):
        return cd.sample(x * 2, top_k=3, seed=1).tokens + 1, cd.probabilities(x, top_p=0.5) * 2

    function, _ = compiled(draw)
    for seed in range(2):
        logits = torch.randn(5, 50, generator=torch.manual_seed(seed)).to(torch_device)
        torch.testing.assert_close(function(logits), draw(logits), rtol=0, atol=0)


@pytest.mark.parametrize(
    "first_call",
    [
        "with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True): cd.sample(x)",
        "torch.func.functionalize(lambda _: cd.sample(x))(x)",
    ],
)
def test_a_first_call_under_a_tensor_mode_does_not_affect_later_ones(first_call):
    run = run_python(f"""
        import contextlib, torch, cupydecode as cd
        x = torch.eye(2)
        with contextlib.suppress(TypeError, RuntimeError):
            {first_call}
        print(cd.sample(x, temperature=0).tokens.tolist())
    """)
    assert run.stdout == "[0, 1]\n", run.stderr
