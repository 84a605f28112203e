"""Array views, packing, compiling, streams and graphs."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import BeamHypotheses, attention_padding_mask, index_sample, reorder_beams
from cupydecode._runtime import pack, row_batches, view

from ..support.backends import obstacle, require
from ..support.emulator import build
from ..support.graphs import bystanders, capture, side_stream
from ..support.sources import edited_copy, run_python


def gather_fields(backend):
    arrays = {name: view(backend.put([[0]]), name) for name in ("x", "index", "out")}
    return arrays | {
        "rows": 1,
        "columns": 1,
        "samples": 1,
        "threads_per_row": 1,
        "out_of_range": None,
    }


def test_missing_and_unknown_fields_raise(emulator):
    fields = gather_fields(emulator)
    pack("IndexSampleArgs", **fields)
    with pytest.raises(TypeError, match="extra"):
        pack("IndexSampleArgs", **fields, extra=1)
    del fields["rows"]
    with pytest.raises(TypeError, match="rows"):
        pack("IndexSampleArgs", **fields)


def test_a_field_of_the_wrong_type_raises(emulator):
    for name, value in [
        ("out_of_range", view(emulator.put([0], "int64"), "wide")),
        ("out_of_range", view(emulator.put([0] * 4, "int32")[::2], "strided")),
        ("out_of_range", view(np.zeros(1, "int32"), "host")),
        ("x", view(np.zeros((1, 1)), "host")),
        ("x", view(emulator.put([[[0]]]), "cube")),
        ("x", pack("RowShape", inner=1, middle=1)),
        ("rows", 1.5),
        ("rows", 2**63),
    ]:
        with pytest.raises(TypeError, match=f"IndexSampleArgs.{name}"):
            pack("IndexSampleArgs", **gather_fields(emulator) | {name: value})


def test_more_rows_than_a_kernel_can_count_raise():
    rows = view(np.broadcast_to(np.uint8(0), (2**32, 1)), "x")
    with pytest.raises(ValueError, match="limit"):
        next(row_batches((2**32,), [rows]))


@given(st.lists(st.slices(6), min_size=4, max_size=4))
def test_views_overlap_exactly_when_they_share_a_cell(cuts):
    cells = np.arange(36).reshape(6, 6)
    a, b = cells[cuts[0], cuts[1]], cells.T[cuts[2], cuts[3]]
    assert view(a, "a").overlaps(view(b, "b")) == bool(set(a.flat) & set(b.flat))


def test_an_edited_header_changes_the_text_that_is_cached(tmp_path):
    code = "from cupydecode._blocks.index_sample import _KERNEL; print(_KERNEL.source())"
    project = edited_copy(tmp_path, "core/array.cuh", "#pragma once", "#pragma once\n")
    edited = run_python(code, project).stdout
    assert edited == run_python(code, project).stdout
    header = project / "kernels/core/array.cuh"
    header.write_text(header.read_text() + "// edited\n")
    assert run_python(code, project).stdout not in ("", edited)


def test_new_sizes_do_not_compile(device):
    if device.name == "emulator":
        compile_once = build.entry_point
    else:
        from cupydecode._runtime.cuda import _load as compile_once

    def gather(rows, columns):
        index_sample(device.put(np.zeros((rows, columns))), [[0]] * rows)

    gather(1, 1)
    compiled = compile_once.cache_info().misses
    gather(300, 1025)
    assert compile_once.cache_info().misses == compiled


def test_importing_loads_no_optional_package():
    done = run_python("""
        import sys, cupydecode
        print({"cupy", "torch", "ml_dtypes", "transformers", "matplotlib"} & set(sys.modules))
    """)
    assert done.stdout == "set()\n", done.stderr


def test_without_cupy_numpy_works_and_the_error_says_what_to_install():
    done = run_python("""
        import sys
        sys.modules["cupy"] = None
        import cupydecode
        print(cupydecode.index_sample([[4, 5]], [[1]]))
        cupydecode.BeamHypotheses.empty()
    """)
    assert done.stdout == "[[5]]\n"
    message = done.stderr.splitlines()[-1]
    assert message.startswith("RuntimeError") and "cuda12" in message
    assert "like=numpy.empty(0)" in message


def test_the_default_place_is_cupy_or_an_error_that_suggests_numpy():
    if obstacle("cupy"):
        with pytest.raises(RuntimeError, match=r"like=numpy\.empty\(0\)"):
            BeamHypotheses.empty()
    else:
        assert require("cupy").get(BeamHypotheses.empty().is_done).shape == (0,)
    for like in ("cuda", np, np.float32):
        with pytest.raises(TypeError, match="like"):
            BeamHypotheses.empty(like=like)


@pytest.mark.parametrize(
    "protocol", [{"__dlpack_device__": lambda: (2, 0)}, {"__cuda_array_interface__": {}}]
)
def test_a_gpu_array_of_another_library_is_refused(protocol):
    with pytest.raises(TypeError, match=r"^x .*cupy\.from_dlpack"):
        index_sample(SimpleNamespace(**protocol), [[0]])


def test_an_array_that_is_only_traced_is_refused():
    class Tracer:  # as under jax.jit
        def __dlpack_device__(self):
            raise AttributeError("a traced array has no device")

    with pytest.raises(TypeError, match=r"^x \(Tracer\) cannot be read.*has no device"):
        index_sample(Tracer(), [[0]])


def test_arrays_on_different_devices_are_named(device):
    there, here = device.put([[0]]), np.array([[0]])
    with pytest.raises(ValueError, match=r"x is on .* but index is on cpu"):
        index_sample(there, here)
    with pytest.raises(ValueError, match="x is on cpu but index is on"):
        index_sample(here, there)
    with pytest.raises(ValueError, match="out is on cpu"):
        index_sample(there, there, out=here)
    with pytest.raises(ValueError, match="parents is on"):
        reorder_beams(here, there, 1)


def test_arrays_that_cannot_be_written_or_read_are_refused():
    read_only = np.broadcast_to(np.zeros(1), (2,))
    with pytest.raises(ValueError, match="read-only"):
        reorder_beams(read_only, [1, 0], 2)
    with pytest.raises(ValueError, match="broadcast"):
        reorder_beams(np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,)), [1, 0], 2)
    with pytest.raises(TypeError, match="byte order"):
        index_sample(np.zeros((1, 1), np.dtype(float).newbyteorder()), [[0]])


def test_tensors_with_gradients_are_read_and_meta_tensors_refused():
    torch = pytest.importorskip("torch")
    assert index_sample(torch.ones(1, 2, requires_grad=True), [[1]]).tolist() == [[1]]
    with pytest.raises(TypeError, match="meta"):
        index_sample(torch.ones(1, 2, device="meta"), [[1]])


def test_a_launch_is_ordered_on_the_current_stream(gpu):
    x, index = gpu.place.zeros((1, 2**26), "int32"), gpu.put([[2**26 - 1]])
    index_sample(x, index)  # compiling would give the additions time to finish
    with side_stream(gpu):
        for _ in range(50):
            x += 1
        result = index_sample(x, index, check=False)
    assert gpu.get(result).tolist() == [[50]]


def test_a_graph_replays_and_spares_later_arrays(gpu):
    with side_stream(gpu):
        scores, ids = gpu.put(np.zeros((2, 4), "float32")), gpu.put(np.ones((2, 4), "int32"))

        def mask():  # drops pad_begin, which the graph goes on writing
            attention_padding_mask(scores, ids, pad_id=0, mask_value=-1, out=scores)

        mask()
        _, replay = capture(gpu, mask)
        others = bystanders(gpu)
        ids[1, 1:] = 0
        replay()
        assert gpu.get(scores).tolist() == [[0, 0, 0, 0], [0, -1, -1, -1]]
        assert all((gpu.get(other) == 7).all() for other in others)


def test_waiting_under_capture_raises_and_leaves_the_capture_valid(gpu):
    with side_stream(gpu):
        x, index, out = gpu.put([[4, 5]]), gpu.put([[0]]), gpu.put([[0]])
        index_sample(x, index, out=out)

        def gather():
            with pytest.raises(RuntimeError, match="capture"):
                index_sample(x, index, out=out)
            with pytest.raises(RuntimeError, match="capture"):
                index_sample(x, [[0]], out=out, check=False)
            index_sample(x, index, out=out, check=False)

        _, replay = capture(gpu, gather)
        index[...] = 1
        replay()
        assert gpu.get(out).tolist() == [[5]]


def test_a_new_thread_can_launch(gpu):
    x, index, out = gpu.put([[4, 5]]), gpu.put([[1]]), gpu.put([[0]])
    thread = threading.Thread(target=lambda: index_sample(x, index, out=out, check=False))
    thread.start()
    thread.join()
    assert gpu.get(out).tolist() == [[5]]


def test_cupy_and_torch_mix_on_one_device():
    cupy, torch = require("cupy"), require("torch_cuda")
    assert cupy.get(index_sample(cupy.put([[4, 5]]), torch.put([[1]]))).tolist() == [[5]]
    assert torch.get(index_sample(torch.put([[4, 5]]), cupy.put([[1]]))).tolist() == [[5]]
