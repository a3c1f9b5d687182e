"""The loader benchmark refuses a different batch, and finds where one loader overtakes another."""

import numpy as np
import pytest
import torch

from bench.loaders.base import Batch
from bench.loaders.compare import ahead_from, frame_error


def batch(level, action=0):
    return Batch(torch.full((2, 4, 3, 5, 5), level / 255), torch.full((2, 4, 10), float(action)))


def error_of(got, lossy, step=2):
    arrays = {key: values.numpy() for key, values in got._asdict().items()}
    return frame_error("peer", arrays, batch(100), [batch(100 - step), batch(100 + step)], lossy)


def test_a_codecs_loss_is_allowed():
    assert error_of(batch(100), lossy=False) == 0
    np.testing.assert_allclose(error_of(batch(100.5), lossy=True), 0.5, rtol=1e-3)


@pytest.mark.parametrize(
    ("got", "options", "cause"),
    [
        (batch(100.5), {"lossy": False}, "levels off"),
        (batch(102), {"lossy": True}, "a step away"),
        (batch(110), {"lossy": True, "step": 50}, "levels off"),
        (batch(100, action=1), {"lossy": True}, "actions differ"),
        (batch(100)._replace(frames=batch(100).frames.half()), {"lossy": True}, "float16"),
    ],
)
def test_a_different_batch_is_refused(got, options, cause):
    with pytest.raises(RuntimeError, match=cause):
        error_of(got, **options)


@pytest.mark.parametrize(
    ("ours", "first"), [([1, 2, 3], 1), ([3, 3, 3], 2), ([1, 5, 5], 3), ([1, 2, 6], None)]
)
def test_ahead_means_ahead_to_the_end(ours, first):
    assert ahead_from(ours, [2, 4, 6]) == first
