"""The emulator notices the faults that it is there to find, when they are put into real kernels."""

import signal

import pytest

from ..support.sources import edited_copy, run_python

pytestmark = pytest.mark.usefixtures("emulator")

PRELUDE = """
import resource
import numpy as np
import cupydecode
from tests.support.emulator import EMULATOR
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
put = lambda values: EMULATOR.upload(np.array(values))
"""

# Prints on how many of 10 schedules a rotation of 64 beams comes out wrong.
ROTATE = f"""{PRELUDE}
values, parents = np.arange(64 * 32).reshape(64, 32), np.roll(np.arange(64), 1)
wrong = 0
for EMULATOR.seed in range(10):
    array = put(values)
    cupydecode.reorder_beams(array, put(parents), 64)
    wrong += not np.array_equal(array, values[parents])
print(wrong)
"""

# The index is one past the end of x.
GATHER = f"{PRELUDE}\ncupydecode.index_sample(put([[1, 2, 3]]), put([[3]]), check=False)"

# The second row starts 8 bytes from a 16-byte boundary.
MASK = f"""{PRELUDE}
cupydecode.attention_padding_mask(put(np.ones((2, 5))), [[1] * 5], pad_id=0, mask_value=0)
"""


def test_the_unedited_kernels_pass():
    done = run_python(ROTATE + GATHER + MASK)
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr


def test_a_removed_barrier_gives_wrong_results_on_every_schedule(tmp_path):
    project = edited_copy(tmp_path, "beam/reorder.cu", "__syncthreads();", "")
    done = run_python(ROTATE, project)
    assert done.stdout == "10\n", done.stderr


def test_a_barrier_that_some_threads_miss_is_reported(tmp_path):
    barrier = "__syncthreads();"
    project = edited_copy(tmp_path, "beam/reorder.cu", barrier, f"if (threadIdx.x) {barrier}")
    assert "deadlock" in run_python(ROTATE, project).stderr


def test_an_overrun_by_one_element_ends_the_process(tmp_path):
    project = edited_copy(
        tmp_path, "blocks/index_sample.cu", "< u64(a.columns)", "<= u64(a.columns)"
    )
    assert run_python(GATHER, project).returncode == -signal.SIGSEGV


def test_a_misaligned_wide_access_ends_the_process(tmp_path):
    project = edited_copy(tmp_path, "blocks/attention_padding_mask.cu", " - misalignment;", ";")
    assert run_python(MASK, project).returncode == -signal.SIGILL
