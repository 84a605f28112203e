"""The calls under torch.compile: whole graphs, any batch size, and CUDA graphs on a GPU."""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cupydecode as cd

from ..support.backends import require

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    counters = torch._dynamo.utils.counters
    counters.clear()
    yield
    assert not counters["inductor"]["cudagraph_skips"]


def compiled(function, device):
    """Compiles `function`. On the CPU it skips Inductor, whose C++ takes many seconds to build."""
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    return torch.compile(function, fullgraph=True, dynamic=True, **options)


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_functions_give_what_they_give_eagerly(torch_device):
    def calls(logits, top_p, mask, step):
        x = logits * 2
        options = {"top_k": 9, "top_p": top_p, "bitmask": mask, "vocab_size": 49}
        drawn = cd.sample(x, seed=2**64 - 1, step=step, logprobs="raw", top_logprobs=2, **options)
        scored = cd.score(x, drawn.tokens, temperature=0.5, ranks=True, top_logprobs=1)
        return drawn, scored, cd.probabilities(logits=x, **options) + 1

    function = compiled(calls, torch_device)
    mask = torch.tensor([[-2, 0x7F0F]], dtype=torch.int32, device=torch_device)
    for call, (rows, step) in enumerate([(3, 2)] * 3 + [(7, 2), (7, 5), (3, 2)]):
        inputs = torch.randn(rows, 50).to(torch_device), torch.rand(rows).to(torch_device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            *results, probabilities = function(*inputs, mask, step)
        *expected, eager_probabilities = calls(*inputs, mask, step)
        assert_equal(
            [*map(vars, results), probabilities], [*map(vars, expected), eager_probabilities]
        )


def test_lists_and_out(torch_device):
    def calls(logits, history):
        options = {"temperature": [0.1, 2], "top_k": (0, 3), "bitmask": [[0xFFFFFFFE]]}
        cd.sample(logits, seed=[1, 2**63], out=cd.Sample(history[:, 1:2]), **options)
        return cd.score(logits, [[1, -100], [2, 3]], temperature=[1, 2]).logprobs

    logits = torch.randn(2, 20, device=torch_device)
    ours, theirs = torch.zeros(2, 2, 3, dtype=torch.int64, device=torch_device)
    torch._dynamo.mark_static_address(ours)
    assert_equal(compiled(calls, torch_device)(logits, ours), calls(logits, theirs))
    assert_equal(ours, theirs)


def test_tracing_leaves_lazy_modules_alone(monkeypatch, tmp_path):
    """CuPy has lazy modules, and torch fails if one imports another while a call is traced."""
    (path := tmp_path / "lazy.py").write_text("raise AssertionError('the module was loaded')")
    spec = importlib.util.spec_from_file_location("lazy", path)
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    function = compiled(cd.probabilities, "cpu")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", module)
        probabilities = function(torch.zeros(2))
    assert probabilities.tolist() == [0.5, 0.5]


def test_a_mask_of_booleans(torch_device):
    def calls(logits, mask, decoder, search):
        return (
            cd.sample(logits, seed=1, bitmask=mask).tokens,
            cd.probabilities(logits, bitmask=[True, False, True] * 10),
            cd.score(logits, bitmask=mask, entropy=True).entropy,
            decoder.step(logits, bitmask=mask),
            decoder.verify(logits[:, None], [[]] * 5, bitmask=mask[:, None]),
            search.step(logits, bitmask=mask),
        )

    logits, function = torch.randn(5, 30, device=torch_device), compiled(calls, torch_device)
    ours, eager = (
        (decoder, cd.BeamSearch(5, beam_width=2, vocab_size=30, max_length=8, like=logits))
        for decoder in decoders(logits, 2)
    )
    for _, search in (ours, eager):
        search.start_many(list(range(5)), [[0]] * 5)
    for _ in range(4):
        mask = torch.rand(5, 30, device=torch_device) < 0.5
        assert_equal(function(logits, mask, *ours), calls(logits, mask, *eager))


def test_a_list_of_integer_flags_is_refused():
    function = compiled(lambda x: cd.probabilities(x, bitmask=[1, 0, 1, 1]), "cpu")
    with pytest.raises(ValueError, match="pass booleans"):
        function(torch.zeros(4))


def test_an_unseeded_draw_differs_on_each_call(torch_device):
    function = compiled(lambda x: [cd.sample(x).tokens for _ in range(2)], torch_device)
    logits = torch.zeros(8, 1000, device=torch_device)
    assert len({tuple(tokens.tolist()) for _ in range(5) for tokens in function(logits)}) == 10


def test_an_unseeded_draw_differs_on_each_replay_despite_manual_seed():
    require("torch_cuda")
    function = compiled(lambda x: [cd.sample(x).tokens for _ in range(2)], "cuda")
    logits, draws = torch.zeros(8, 1000, device="cuda"), set()
    for _ in range(6):  # These are a warm-up, a capture and four replays.
        torch.manual_seed(0)
        draws |= {tuple(tokens.tolist()) for tokens in function(logits)}
    assert len(draws) == 12


def test_an_unseeded_draw_follows_manual_seed_outside_cuda_graphs(torch_device):
    function = torch.compile(lambda x: cd.sample(x).tokens, fullgraph=True, backend="aot_eager")
    logits, draws = torch.zeros(8, 1000, device=torch_device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(function(logits).tolist())
    assert draws[0] == draws[1] != draws[2]


def test_an_unseeded_draw_differs_in_each_thread(torch_device):
    # In torch 2.11, threads that race under fullgraph=True turn off later compilations.
    function = torch.compile(lambda x: cd.sample(x).tokens, backend="aot_eager")
    logits = torch.zeros(8, 1000, device=torch_device)
    function(logits)
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda x: tuple(function(x).tolist()), [logits] * 20))) == 20


def test_the_seed_passes_opcheck(torch_device):
    ops = traced_ops(lambda x: cd.sample(x).tokens, torch.zeros(2, 3, device=torch_device))
    assert len(ops) == 2
    torch.library.opcheck(*ops[0])


def test_the_gradient_is_the_eager_one(torch_device):
    def loss(logits, tokens):
        result = cd.score(logits[:, :-1] * 2, tokens, entropy=True)
        return (result.logprobs + result.entropy).sum()

    function = compiled(loss, torch_device)
    for rows in (2, 2, 2, 5):
        logits = torch.randn(rows, 4, 30, device=torch_device, requires_grad=True)
        tokens = torch.randint(-9, 30, (rows, 3), device=torch_device)
        ours, eager = (torch.autograd.grad(f(logits, tokens), logits) for f in (function, loss))
        assert_equal(ours, eager)


def test_a_bad_value_raises_as_it_does_eagerly(torch_device):
    function = torch.compile(lambda x: cd.sample(x, top_p=1.5), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="top_p must be from 0 to 1"):
        function(torch.zeros(2, 3, device=torch_device))


def test_lists_of_ids_are_read_as_they_are_eagerly():
    logits = torch.zeros(1, 2, 3)
    decoder = cd.Decoder(1, vocab_size=3, max_length=8, max_drafts=1, like=logits)

    def empty(rows):
        return decoder.step(rows, slots=[]), cd.score(rows, []).logprobs

    traced = torch.compile(fullgraph=True, backend="eager")
    assert_equal(traced(empty)(logits[:0, 0]), empty(logits[:0, 0]))
    with pytest.raises(TypeError, match="drafts must hold integers"):
        traced(lambda x: decoder.verify(x, [[1.5]]))(logits)


def traced_ops(function, *inputs):
    """Each of our ops that `function` reaches under torch.compile, with its arguments."""
    found = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "cupydecode":
                found.append((target, args))
            return super().call_function(target, args, kwargs)

    torch.compile(function, fullgraph=True, backend=lambda graph, _: Recorder(graph).run)(*inputs)
    return found


def test_the_functions_pass_opcheck(torch_device):
    def calls(logits, tokens):
        return (
            cd.sample(logits, top_k=tokens, seed=1, logprobs="filtered", top_logprobs=2).tokens,
            cd.probabilities(logits, top_p=0.5),
            cd.score(logits, tokens, ranks=True, entropy=True, top_logprobs=2).logprobs,
        )

    logits = torch.randn(20, 3, device=torch_device).T.requires_grad_()
    ops = traced_ops(calls, logits, torch.tensor([1, -100, 3], device=torch_device))
    assert len(ops) == 3
    for op, arguments in ops:
        torch.library.opcheck(op, arguments)


def decoders(table, count):
    """Makes `count` decoders that hold the same requests."""
    made = [
        cd.Decoder(5, vocab_size=30, max_length=64, max_drafts=2, like=table) for _ in range(count)
    ]
    for decoder in made:
        for slot in range(5):
            decoder.start(slot, [slot], cd.SamplingParams(frequency_penalty=1, seed=slot))
    return made


def test_steps_are_neither_dropped_nor_reordered(torch_device):
    table = 3 * torch.randn(30, 30, device=torch_device)

    def steps(decoder, slots, drafts):
        state = decoder.state
        before = state.last_tokens + 0
        decoder.step(table[state.last_tokens])  # This step's result is not used.
        decoder.step(table[slots], slots=slots)  # This step's inputs do not read the state.
        tokens, counts = decoder.verify(table[drafts], drafts[:, 1:], slots=slots)
        last = decoder.step(table[before], out=before.new_empty(5, 1))
        edited = decoder.edit(table[before])
        own = decoder.step(table[before], tokens=edited.argmax(1))
        again = decoder.edit(table[before])  # It has the same arguments, but a later state.
        return before, tokens, counts, last, state.lengths * 2, edited, own, again

    function = compiled(steps, torch_device)
    for _ in range(2):  # A second decoder must not replay the first one's graph.
        ours, eager = decoders(table, 2)
        for rows in (2, 2, 2, 2, 4, 4):
            slots = torch.randperm(5, device=torch_device)[:rows].clone()
            inputs = slots, torch.randint(30, (rows, 3), device=torch_device)
            assert_equal(function(ours, *inputs), steps(eager, *inputs))
        assert list(map(ours.result, range(5))) == list(map(eager.result, range(5)))
        assert_equal(vars(ours.state), vars(eager.state))


def test_a_beam_search(torch_device):
    table = 3 * torch.randn(30, 30, device=torch_device)
    searches = [
        cd.BeamSearch(2, beam_width=3, vocab_size=30, max_length=8, like=table) for _ in "ab"
    ]

    def step(search, tokens):
        tokens, parents = search.step(table[tokens])
        return tokens, parents, search.hypotheses.is_done.all()

    function, tokens = compiled(step, torch_device), torch.arange(2, device=torch_device)
    for search in searches:
        search.start_many([0, 1], [[0], [1]], cd.BeamParams(end_ids=5, no_repeat_ngram_size=2))
    while not searches[1].done():
        expected = step(searches[1], tokens)
        assert_equal(function(searches[0], tokens), expected)
        tokens = expected[0]
    assert searches[0].result(1) == searches[1].result(1)


def test_the_steps_pass_opcheck(torch_device):
    """opcheck compares one call with the next, so these requests repeat themselves."""
    logits = 9 * torch.eye(2, 4, device=torch_device)
    decoder = cd.Decoder(2, vocab_size=4, max_length=64, max_drafts=1, like=logits)
    decoder.start_many([0, 1], [[0], [1]], cd.SamplingParams(temperature=0))
    search = cd.BeamSearch(1, beam_width=2, vocab_size=4, max_length=64, like=logits)
    search.start(0, [0])
    search.step(logits.sum(0, keepdim=True))

    def calls(logits):
        decoder.step(logits)
        decoder.verify(logits[:, None].expand(2, 2, 4), [[0], [3]])
        decoder.edit(logits)
        search.step(logits)

    ops = traced_ops(calls, logits)
    assert len(ops) == 4
    for op, arguments in ops:
        torch.library.opcheck(op, arguments)


def test_values_as_clients_send_them(torch_device):
    def calls(logits):
        options = {"temperature": None, "top_k": 5.0, "top_p": [None, 0.5], "min_p": None}
        drawn = cd.sample(logits, seed=3.0, step=None, logprobs=True, **options)
        scored = cd.score(logits, drawn.tokens, temperature=None)
        off = [cd.probabilities(logits, top_k=top_k) for top_k in (2**64 + 1, 1e30, -1)]
        return drawn.tokens, scored.logprobs, cd.probabilities(logits, **options), *off

    logits = torch.randn(2, 20, device=torch_device)
    assert_equal(compiled(calls, torch_device)(logits), calls(logits))
