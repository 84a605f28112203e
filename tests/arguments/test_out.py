"""Only results with a value for each row may be written to a column, such as `[B, 1]`."""

import numpy as np
import pytest

from cupydecode import Decoder, attention_padding_mask, index_sample


def test_a_matrix_result_refuses_an_extra_axis(backend):
    values, out = backend.put(np.eye(2), "int64"), backend.put(np.zeros((2, 2, 1)), "int64")
    decoder = Decoder(2, vocab_size=4, max_length=9, like=values)
    for call in (
        lambda: index_sample(values, values, out=out),
        lambda: attention_padding_mask(values, values, pad_id=0, mask_value=0, out=out),
        lambda: decoder.lookup(2, out=out),
    ):
        with pytest.raises(ValueError, match=r"out must have shape \[2, 2\], got \[2, 2, 1\]"):
            call()
