"""`cupydecode.distributed` in real processes. The functions that take a group run on each rank."""

import functools
import itertools
import re
import sys
from unittest import mock

import numpy as np
import pytest

import cupydecode as cd

from ..support.backends import Backend, require
from ..support.layouts import (
    FLOATS,
    Argument,
    assert_call_matches_numpy,
    both_orders,
    input_variants,
    mask_variants,
    output,
)
from ..support.logits import make_rows, pack_mask

torch = pytest.importorskip("torch")
if sys.platform != "linux":
    pytest.skip("the ranks meet on Linux's loopback interface", allow_module_level=True)

import torch.distributed as dist  # noqa: E402
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard  # noqa: E402

from cupydecode import distributed  # noqa: E402

from ..support.ranks import Ranks  # noqa: E402

SIZE = 2501  # No world size divides this, and shards start in the middle of mask words.


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(
        [2, 3, 4, 8], tmp_path_factory.mktemp("ranks") / "store", [__name__, "torch._dynamo"]
    )
    yield pool
    pool.close()


def random_logits(device, *shape, size=SIZE):
    values = make_rows(np.random.default_rng(shape), int(np.prod(shape)), size, "peaked")
    return torch.from_numpy(values).reshape(*shape, size).to(device, torch.bfloat16)


def shard_of(logits, group):
    """Returns this rank's shard as a strided view. The padding is NaN, which must not be read."""
    padded = torch.nn.functional.pad(logits, (0, -logits.shape[-1] % group.size()), value=torch.nan)
    return padded.chunk(group.size(), -1)[group.rank()]


def bool_mask_for(logits):
    allowed = np.random.default_rng(0).random(logits.shape) < 0.4
    return torch.from_numpy(allowed).to(logits.device)


def bitmask_for(logits):
    return torch.from_numpy(pack_mask(bool_mask_for(logits).cpu().numpy())).to(logits.device)


def assert_same(got, expected, tolerance=0):
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    torch.testing.assert_close(vars(got), vars(expected), **close)


def check_sample(group, device):
    for shape in [(), (1,), (5,), (0,), (3, 2)]:
        logits = random_logits(device, *shape)
        if shape == (5,):
            logits[1, -1], logits[3], logits[4, :-2] = torch.nan, -torch.inf, -torch.inf
        each = torch.arange(shape[0] if shape else 1, device=device)
        option_sets = [
            {"temperature": 0},
            {"top_k": 50, "top_p": 0.9, "temperature": 3},
            {"top_k": 128, "temperature": each % 3 * 2.0, "step": each, "invalid_token": 7},
            {"top_k": 129, "temperature": 3},
            {"top_p": 0.9, "temperature": 3, "step": 2**40},
            {"top_k": each * 20, "min_p": [0.01] * len(each), "seed": each, "temperature": 3},
            {"top_k": 5, "logprobs": "raw", "top_logprobs": 3, "step": each},
            {"top_p": 0.5, "logprobs": "filtered"},
        ]
        masks = [None, bitmask_for(logits), bool_mask_for(logits)]
        masks = itertools.islice(itertools.cycle(masks), group.size(), None)
        for options, bitmask in zip(option_sets, masks, strict=False):
            options = {"seed": 2**64 - 5, "bitmask": bitmask, "vocab_size": SIZE} | options
            got = distributed.sample(shard_of(logits, group), group=group, **options)
            assert_same(got, cd.sample(logits, **options))


def check_score(group, device):
    for shape, ids_shape in [((), ()), ((5,), (3,)), ((0,), ()), ((3, 2), ())]:
        logits = random_logits(device, *shape).float()
        if shape == (5,):
            logits[1, -1], logits[4, :-200] = torch.nan, -torch.inf
        tokens = torch.randint(-500, SIZE, shape + ids_shape, generator=torch.manual_seed(1))
        mask = bool_mask_for(logits) if group.size() == 3 else bitmask_for(logits)
        options = {"bitmask": mask, "vocab_size": SIZE, "temperature": 0.7}
        options |= {"tokens": tokens.to(device), "ranks": True, "entropy": True, "top_logprobs": 4}
        shard = shard_of(logits, group).requires_grad_()
        results = (
            distributed.score(shard, group=group, **options),
            cd.score(logits.requires_grad_(), **options),
        )
        assert_same(*results, 1e-5)
        for result in results:
            (result.logprobs.sum() + 2 * result.entropy.sum()).backward()
        width = min(shard.shape[-1], SIZE - group.rank() * shard.shape[-1])
        expected = shard_of(logits.grad, group)[..., :width]
        torch.testing.assert_close(shard.grad[..., :width], expected, equal_nan=True)
        alone = distributed.score(shard.detach(), group=group, vocab_size=SIZE, entropy=True)
        assert_same(alone, cd.score(logits.detach(), entropy=True), 1e-5)


def owned_rows(group, device, rows):
    logits = random_logits(device, rows, 2, size=24)
    got, first = distributed.own_rows(shard_of(logits, group), group=group)
    assert torch.equal(got, logits[first : first + len(got)])
    return first, len(got)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("check", [check_sample, check_score])
def test_every_rank_gets_what_one_process_gets(ranks, torch_device, check, size):
    ranks.run(size, check, torch_device)


def test_own_rows(ranks, torch_device):
    assert ranks.run(3, owned_rows, torch_device, 7) == [(0, 3), (3, 3), (6, 1)]
    assert ranks.run(4, owned_rows, torch_device, 2) == [(0, 1), (1, 1), (2, 0), (2, 0)]


def unseeded(group, device, top_k):
    shard = torch.zeros(16, 100, device=device)
    assert distributed.sample(shard[:0], group=group, top_k=top_k).tokens.shape == (0,)
    assert distributed.sample(shard[0], group=group, top_k=top_k).tokens.shape == ()
    return [distributed.sample(shard, group=group, top_k=top_k).tokens.tolist() for _ in range(2)]


@pytest.mark.parametrize("top_k", [0, 100])
def test_without_a_seed_the_ranks_agree_and_draw_anew(ranks, torch_device, top_k):
    first, *others = ranks.run(3, unseeded, torch_device, top_k)
    assert others == [first] * 2 and first[0] != first[1] and len(set(first[0])) > 1


def check_out(group, device):
    logits, history = (
        random_logits(device, 3, size=40),
        torch.zeros(3, 4, dtype=torch.int64, device=device),
    )
    shard = shard_of(logits, group)
    for column, top_k in enumerate([0, 5]):
        out = cd.Sample(history[:, column : column + 1])
        assert distributed.sample(shard, group=group, top_k=top_k, seed=1, out=out) is out
        assert torch.equal(history[:, column], cd.sample(logits, top_k=top_k, seed=1).tokens)
    expected = cd.score(logits, history[:, 0], ranks=True)
    out = cd.Score(*[torch.empty_like(each) for each in list(vars(expected).values())[:3]])
    assert distributed.score(shard, history[:, 0], group=group, ranks=True, out=out) is out
    assert_same(out, expected, 1e-5)


def test_out(ranks, torch_device):
    ranks.run(2, check_out, torch_device)


def check_plan_cache(group, device, order, size):
    """Every rank holds the same shard, so the whole row is that shard repeated."""
    backend, rng = Backend(f"torch_{device}"), np.random.default_rng(size)
    shard, per_row = rng.standard_normal((4, size)), np.array([3, 1, 2, 4])
    common = [{"shard": each} for each in input_variants(shard, FLOATS)]
    common += [{"temperature": each} for each in input_variants(per_row, ["float32", "float64"])]
    common += [{"bitmask": each} for each in mask_variants(rng, [4], size * group.size())]
    integers = input_variants(per_row, ["int64", "int32"])
    draws = [{name: each} for name in ("seed", "step") for each in integers]
    draws += [{"top_k": 5}, {"shard": Argument(shard[:2].astype(np.float32))}]
    draws += [{"out": cd.Sample(output(4, "int64", layout))} for layout in ("dense", "spaced")]
    for name, base, changes in [
        ("sample", {"top_k": 20, "seed": 1}, draws),
        ("score", {"tokens": integers[0], "ranks": True}, [{"tokens": each} for each in integers]),
    ]:

        def on_whole_rows(shard, name=name, **options):
            return getattr(cd, name)(np.tile(shard, group.size()), **options)

        call = functools.partial(getattr(distributed, name), group=group)
        for change in [*common, *changes][::order]:
            arguments = {"shard": Argument(shard.astype(np.float32))} | base | change
            assert_call_matches_numpy(backend, call, on_whole_rows, arguments)


@pytest.mark.parametrize("torch_device", ["cuda"], indirect=True)  # The CPU path has no plans.
@both_orders(45)
def test_no_call_reuses_the_launch_plan_of_other_arguments(ranks, torch_device, order, size):
    ranks.run(2, check_plan_cache, torch_device, order, size)


def check_dtensors(group, device):
    mesh = DeviceMesh.from_group(group, device)
    for size in (5, 100):  # With 5 columns, the last of the four ranks gets none.
        logits = random_logits(device, 3, size=size).float()
        local = (*logits.chunk(4, 1), logits[:, :0])[group.rank()].clone().requires_grad_()
        shard = DTensor.from_local(local, mesh, [Shard(1)], shape=logits.shape, stride=(size, 1))
        for options in ({"top_k": 3, "seed": 0}, {"seed": 0}):
            assert_same(distributed.sample(shard, **options), cd.sample(logits, **options))
        got, first = distributed.own_rows(shard)
        assert torch.equal(got, logits[first : first + 1])
        distributed.score(shard, [0, 4, 2]).logprobs.sum().backward()
        cd.score(logits.requires_grad_(), [0, 4, 2]).logprobs.sum().backward()
        torch.testing.assert_close(
            local.grad, (*logits.grad.chunk(4, 1), logits[:, :0])[group.rank()]
        )
    with pytest.raises(TypeError, match=r"cupydecode\.distributed"):
        cd.score(shard, [0, 0, 0])
    with pytest.raises(ValueError, match="sharded once on its last axis"):
        distributed.sample(DTensor.from_local(logits, mesh, [Replicate()]))


def test_a_dtensor_supplies_the_shard_and_the_group(ranks, torch_device):
    ranks.run(4, check_dtensors, torch_device)


class ByteCounter(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the bytes that this rank receives, in whatever collectives run."""

    def __init__(self, group):
        super().__init__()
        self.size, self.received = group.size(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            # Of what a collective returns, all but one part in `size` comes from the others.
            arrays = args[0] if isinstance(args[0], list) else [args[0]]
            copies = self.size if "reduce" in op.name() else 1
            self.received += copies * sum(a.nbytes for a in arrays) * (1 - 1 / self.size)
        return op(*args, **kwargs or {})


def check_bad_arguments(group, device):
    shard = torch.zeros(1, 4, device=device)  # With one row, some ranks own none.
    cases = [
        (distributed.sample, {"top_p": [2.0]}, "top_p must be"),
        (distributed.sample, {"top_k": [1, 2]}, "top_k has shape"),
        (distributed.sample, {"vocab_size": 13}, "vocab_size must be from 1 to 12"),
        (distributed.sample, {"logprobs": "all"}, "logprobs must be"),
        (distributed.sample, {"out": cd.Sample(shard)}, r"out\.tokens must be int64"),
        (distributed.score, {"tokens": [12]}, "the id 12"),
        (distributed.score, {"temperature": 0}, "temperature must be"),
        (distributed.score, {"shard": shard.long()}, "must be float32"),
        (distributed.own_rows, {"shard": shard[0]}, r"shape \[B, "),
        (distributed.own_rows, {"shard": [[0.0]]}, "torch tensor"),
    ]
    with ByteCounter(group) as counter:
        for call, arguments, message in cases:
            with pytest.raises((TypeError, ValueError), match=message):
                call(**{"shard": shard, "group": group} | arguments)
    return counter.received / len(cases)


def test_a_bad_argument_raises_on_every_rank_after_only_the_argument_check(ranks, torch_device):
    assert ranks.run(3, check_bad_arguments, torch_device) == pytest.approx([2 * 8] * 3)


def assert_usable(group, device):
    shard = torch.full((2, 4), float(group.rank()), device=device)
    tokens = distributed.sample(shard, group=group, temperature=0).tokens
    assert tokens.tolist() == [4 * (group.size() - 1)] * 2


def check_unequal_widths(group, device, widths):
    shard, size = torch.zeros(3, widths[group.rank()], device=device), sum(widths)
    for call, arguments in [
        (distributed.own_rows, {}),
        (distributed.sample, {"top_p": 0.9}),
        (distributed.sample, {"top_k": 2, "vocab_size": size}),
        (distributed.score, {"tokens": [size - 1] * 3}),
    ]:
        assert_usable(group, device)
        with pytest.raises(ValueError, match=re.escape(f"on every rank, got {widths}; pad")):
            call(shard, group=group, **arguments)


@pytest.mark.parametrize("widths", [[51, 50], [4, 4, 3], [2, 2, 0]])
def test_unequal_widths_raise_on_every_rank(ranks, torch_device, widths):
    ranks.run(len(widths), check_unequal_widths, torch_device, widths)


def check_mismatched_arguments(group, device):
    shard, sample, score = torch.zeros(3, 4, device=device), distributed.sample, distributed.score
    out = cd.Sample(torch.zeros(3, dtype=torch.int64, device=device))
    for call, on_all_ranks, on_rank_1, message in [
        (sample, {}, {"call": score}, "the function must be"),
        (sample, {}, {"shard": shard[:2]}, r"leading axes .* \[\[3\], \[2\], \[3\]\]"),
        (score, {}, {"shard": shard[None]}, "leading axes must be"),
        (distributed.own_rows, {}, {"shard": shard.half()}, "dtype must be"),
        (sample, {"top_k": 11}, {"vocab_size": 11}, "vocab_size must be the same"),
        (sample, {"top_k": 2}, {"top_k": 3}, r"top_k .* \[2, 3, 2\]"),
        (sample, {}, {"temperature": 0}, r"greedy.* \[0, 1, 0\]"),
        (sample, {"top_k": 2}, {"seed": 1}, "whether seed is None"),
        (sample, {}, {"logprobs": "raw"}, "^logprobs must be"),
        (sample, {"logprobs": "raw"}, {"top_logprobs": 2}, "top_logprobs must be"),
        (sample, {}, {"out": out}, "fields of out"),
        (score, {"tokens": [0] * 3}, {"tokens": [[0, 1]] * 3}, "shape of tokens"),
        (score, {"tokens": [0] * 3}, {"ranks": True}, "ranks must be"),
        (score, {}, {"entropy": True}, "entropy must be"),
        (score, {}, {"top_logprobs": 2}, "top_logprobs must be"),
        (score, {}, {"vocab_size": 11}, "vocab_size must be the same"),
        (sample, {}, {"top_p": 2.0}, "top_p must be from 0 to 1"),
        (sample, {}, {"logprobs": "\U0001f600" * 9000}, "logprobs must be one of"),
        (score, {}, {"out": cd.Score(), "entropy": True}, r"out\.entropy is None"),
        (score, {}, {"shard": shard[0, 0]}, "width must be"),
    ]:
        arguments = {"call": call, "shard": shard} | on_all_ranks
        arguments |= on_rank_1 if group.rank() == 1 else {}
        with pytest.raises(ValueError, match=message):
            arguments.pop("call")(group=group, **arguments)
    with pytest.raises(TypeError if group.rank() == 1 else ValueError, match="torch tensor"):
        sample([0.0] if group.rank() == 1 else shard, group=group)
    assert_usable(group, device)


def test_arguments_that_would_mismatch_a_collective_raise_on_every_rank(ranks, torch_device):
    ranks.run(3, check_mismatched_arguments, torch_device)


def without_a_cpu_backend(group):
    """gloo stands in for NCCL, which cannot have several ranks on one GPU."""
    shard, received = torch.zeros(2, 4, device="cuda"), []
    try:
        with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
            with pytest.raises(ValueError, match=re.escape("on every rank, got [4, 3]")):
                distributed.own_rows(shard[:, group.rank() :], group=group)
            for _ in range(2):
                with ByteCounter(group) as counter:
                    distributed.own_rows(shard, group=group)
                received.append(counter.received)
    finally:
        distributed._compare._compared_on_gpu.clear()
    return received[0] - received[1]


def test_a_gpu_only_group_compares_arguments_only_until_a_call_passes(ranks):
    require("torch_cuda")
    assert ranks.run(2, without_a_cpu_backend) == [8, 8]


def bytes_relative_to_all_gather(group, device):
    rows = 64 if device == "cuda" else 8  # Any multiple of 8 gives the same fractions.
    shard = torch.randn(rows, 128256 // 8, device=device).bfloat16()
    calls = [
        lambda: distributed.score(shard, [0] * rows, group=group, entropy=True, ranks=True),
        lambda: distributed.sample(shard, group=group, temperature=0),
        lambda: distributed.sample(shard, group=group, top_k=50, top_p=0.9),
        lambda: distributed.sample(shard, group=group, min_p=0.1, logprobs="raw"),
    ]
    fractions = []
    for call in calls:
        with ByteCounter(group) as counter:
            call()
        fractions.append(counter.received / (7 * shard.nbytes))
    return fractions


def test_bytes_received(ranks, torch_device):
    for *summaries, rows in ranks.run(8, bytes_relative_to_all_gather, torch_device):
        assert all(0 < fraction < 0.03 for fraction in summaries)
        assert rows == pytest.approx(1 / 8, rel=0.01)


def test_with_nccl_no_call_synchronizes_and_all_can_be_captured(tmp_path):
    require("torch_cuda")
    logits, step = random_logits("cuda", 4), torch.zeros((), dtype=torch.int64, device="cuda")
    tokens = torch.arange(4, device="cuda")

    def calls(library):
        return [
            library.sample(logits, top_k=50, temperature=3, seed=1, step=step),
            library.sample(logits, top_p=0.9, temperature=3, seed=1, step=step, logprobs="raw"),
            library.score(logits, tokens, ranks=True, entropy=True, top_logprobs=2),
        ]

    with mock.patch.dict("os.environ", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
        graph = torch.cuda.CUDAGraph()
        try:
            calls(distributed)
            torch.cuda.set_sync_debug_mode("error")
            calls(distributed)
            torch.cuda.set_sync_debug_mode("default")
            with torch.cuda.graph(graph):
                results, (rows, _) = calls(distributed), distributed.own_rows(logits)
                unseeded = distributed.sample(logits, top_k=99, temperature=99, step=step)
                with pytest.raises(RuntimeError, match="repeat one draw"):
                    distributed.sample(logits, top_k=5)
            seen = set()
            for _ in range(3):
                step += 1
                logits.copy_(logits.roll(1, 1))
                graph.replay()
                for got, expected in zip(results, calls(cd), strict=True):
                    assert_same(got, expected, 1e-5)
                assert torch.equal(rows, logits)
                seen.add(tuple((unseeded.tokens - step).tolist()))
            assert len(seen) == 3
        finally:
            torch.cuda.set_sync_debug_mode("default")
            graph.reset()  # NCCL's shutdown waits until its graphs are destroyed.
            dist.destroy_process_group()
