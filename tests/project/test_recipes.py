"""The rules in docs/recipes.md agree with their definitions, on CuPy if there is a GPU."""

import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import cupydecode as cd

from ..support.backends import obstacle, require
from ..support.sources import ROOT
from .test_docs import FENCED, python_blocks

PAGE = "docs/recipes.md"
STEPS = ["top_n_sigma", "typical", "xtc", "mirostat", "guided", "top_p_first"]
ROWS = np.float32(np.random.default_rng(1).normal(0, np.linspace(0.3, 5, 40)[:, None], (40, 100)))
ROWS[::2, ::3] = -np.inf
ROWS[1, 1:] = -np.inf  # A forced token's row is like this one.


@pytest.fixture(scope="module")
def page():
    """What the page's blocks define, except for JAX's."""
    names = {}
    for code in python_blocks(PAGE):
        if obstacle("cupy"):
            code = code.replace("import cupy as cp", "import numpy as cp")
        if "import jax" not in code:
            exec(compile(code, str(ROOT / PAGE), "exec"), names)
    return SimpleNamespace(**names)


def host(array):
    return np.array(array.tolist())


def softmax(row):
    weights = np.exp(row.astype(float) - row.max())
    return weights / weights.sum()


def warped(rows, **warpers):
    """The rows after those of transformers' warpers that are named, in the order given."""
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    scores = torch.tensor(rows)
    for name, value in warpers.items():
        scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    return scores.numpy()


@pytest.mark.parametrize("n", [0, 1, 2.5])
def test_top_n_sigma(page, n):
    rows = ROWS.copy()
    rows[3, 0] = -1e30  # DRY can take this much, and its square does not fit float32.
    kept = page.top_n_sigma(page.cp.asarray(rows), n).tolist()
    assert kept == [
        (row >= row.max() - n * row[row > -np.inf].std()).tolist() for row in rows.astype(float)
    ]


@pytest.mark.parametrize("mass", [0.2, 0.9])
def test_typical(page, mass):
    probs = cd.probabilities(page.cp.asarray(ROWS), temperature=0.8, top_k=50)
    expected = warped(ROWS, Temperature=0.8, TopK=50, Typical=mass) > -np.inf
    assert page.typical(probs, mass).tolist() == expected.tolist()


def test_xtc(page):
    probs, seeds = cd.probabilities(page.cp.asarray(ROWS)), page.cp.arange(len(ROWS))
    expected = np.isfinite(ROWS)
    assert page.xtc(probs, 0.1, 0, seeds, 0).tolist() == expected.tolist()
    for row, kept in zip(ROWS, expected, strict=True):
        top_choices = [token for token in np.argsort(-row) if softmax(row)[token] >= 0.1]
        kept[top_choices[:-1]] = False
    assert page.xtc(probs, 0.1, 1, seeds, 0).tolist() == expected.tolist()

    probs = page.cp.asarray([[0.6, 0.4]] * 500)
    kept = page.xtc(probs, 0.1, 0.25, page.cp.full(500, 7), page.cp.arange(500))
    assert 0.17 < 1 - host(kept)[:, 0].mean() < 0.33


def test_mirostat(page):
    """`mu` follows the definition, and stands still for a forced token and after the end."""
    page.mu[...] = 6
    outputs = page.generate(page.step_mirostat, forced_tokens={2: 9}, end_ids=range(4))
    assert len(set(map(len, outputs))) > 1
    table, expected = host(page.table), []
    for slot, tokens in enumerate(outputs):
        mu = 6
        for n, (last, token) in enumerate(zip([slot, *tokens], tokens, strict=False)):
            if n != 2:
                probs = softmax(table[last])
                kept = (-np.log2(probs) <= mu) | (probs == probs.max())
                assert kept[token]
                mu -= 0.1 * (-np.log2(probs[token] / probs[kept].sum()) - 3)
        expected.append(mu)
    assert page.mu.tolist() == pytest.approx(expected, abs=1e-3)


def test_guidance(page):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    first, second = ROWS[3:4], ROWS[5:6]

    def model(*args, **kwargs):
        logits = torch.tensor(second)[None]
        return transformers.modeling_outputs.CausalLMOutputWithPast(logits=logits)

    processor = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(1.5, model)
    expected = processor(torch.tensor([[0]]), torch.tensor(first)).softmax(-1).numpy()
    found = page.guided(page.cp.asarray(first), page.cp.asarray(second), 1.5)
    np.testing.assert_allclose(host(cd.probabilities(found)), expected, atol=1e-5)


def test_guidance_keeps_the_bans_of_both_rows(page):
    rows = page.cp.asarray([[[-np.inf, 1, -np.inf, 3]], [[1, -np.inf, -np.inf, 2]]])
    assert page.guided(*rows, 3).tolist() == [[-np.inf, -np.inf, -np.inf, 5]]


def test_top_p_before_top_k(page):
    params = {"temperature": 0.8, "top_k": 10, "logprobs": "filtered"}
    tokens = page.generate(page.step_top_p_first, **params)[0]
    rows = warped(host(page.table)[[0, *tokens[:-1]]], Temperature=0.8, TopP=0.9, TopK=10)
    expected = [softmax(row)[token] for row, token in zip(rows, tokens, strict=True)]
    assert np.exp(page.decoder.result(0).logprobs) == pytest.approx(expected, rel=1e-4)


def test_codebooks_start_and_end_one_step_apart(page):
    for codebooks in page.codes.tolist():
        frames = codebooks[0].index(page.END)
        for delay, tokens in enumerate(codebooks):
            assert tokens[:delay] == [page.DELAY] * delay and page.DELAY not in tokens[delay:]
            assert tokens.index(page.END) == delay + frames and tokens.count(page.END) == 1


def test_samples_differ(page):
    assert len({tuple(sample.tokens) for sample in page.samples}) == 4


@pytest.mark.parametrize("name", STEPS)
def test_a_rule_obeys_bans_and_forced_tokens(page, name):
    params = {"allowed_ids": [3, 4, 5], "forced_tokens": {1: 77}, "max_new_tokens": 8}
    for tokens in page.generate(getattr(page, f"step_{name}"), **params):
        assert len(tokens) == 8 and tokens.pop(1) == 77 and set(tokens) <= {3, 4, 5}


@pytest.mark.parametrize("bad", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize("name", STEPS)
def test_an_idle_row_may_hold_anything(page, name, bad):
    def step(logits):
        page.decoder.cancel(1)
        logits[1] = bad
        rule(logits)

    rule, page.mu[...] = getattr(page, f"step_{name}"), 6
    expected = page.generate(rule, max_new_tokens=4)
    expected[1], page.mu[...] = [], 6
    assert page.generate(step, max_new_tokens=4) == expected and page.mu.tolist()[1] == 6


@pytest.mark.parametrize("name", STEPS)
def test_nan_ends_its_request(page, name):
    def step(logits):
        logits[1, 5] = np.nan
        getattr(page, f"step_{name}")(logits)

    page.generate(step, max_new_tokens=2)
    reasons = [page.decoder.result(slot).finish_reason for slot in range(4)]
    assert reasons == ["length", "error", "length", "length"]


@pytest.mark.parametrize("name", STEPS)
def test_a_rule_can_be_captured(page, name):
    """A call that waits for the GPU would make the capture fail."""
    rule, page.mu[...] = getattr(page, f"step_{name}"), 6
    expected = page.generate(rule, max_new_tokens=8)
    graph = cd.capture(lambda: rule(page.table[page.state.last_tokens]), like=page.table)
    page.mu[...] = 6
    assert page.generate(lambda _: graph(), max_new_tokens=8) == expected


def test_the_codebooks_step_can_be_captured(page):
    logits = page.table[: page.B * page.C].reshape(page.B, page.C, -1)
    graph = cd.capture(lambda: page.step_codebooks(logits), like=logits)
    page.audio.start(1, [], cd.SamplingParams(end_ids=page.END))
    assert graph().tolist() == [[0, page.END, 0], [0, 0, 0]]


def test_jax_on_a_gpu():
    """The page's last block, with its callback for a GPU. JAX keeps memory, so it runs apart."""
    require("cupy")
    if not importlib.util.find_spec("jax"):
        pytest.skip("jax is not installed")
    *_, on_cpu, on_gpu = (code for _, code in FENCED.findall((ROOT / PAGE).read_text("utf-8")))
    definitions, _, check = on_cpu.partition("\nlogits = ")
    script = [
        "import cupy as cp, jax, numpy as np, cupydecode as cd",
        "if jax.default_backend() != 'gpu': raise SystemExit(77)",
        *(definitions, on_gpu, f"logits = {check}"),
    ]
    env = os.environ | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    code = subprocess.call([sys.executable, "-c", "\n".join(script)], cwd=ROOT, env=env)
    if code == 77:
        pytest.skip("JAX has no GPU")
    assert code == 0
