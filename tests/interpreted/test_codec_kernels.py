"""The codec's kernels, against its twin."""

import math

import numpy as np
import pytest
import torch

from gpubuf_kernels.arrays import to_numpy, torch_arrays
from test_codec import assert_same_state, exercise, footage, noise, store_for

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from gpubuf_kernels.gpu.codec import decode_runs, decode_tile, encode  # noqa: E402


@triton.jit
def gather(data, index, ids, out, N: tl.constexpr, RUNS: tl.constexpr, G: tl.constexpr):
    id, size = tl.load(ids + tl.program_id(0)), G.channels * G.pixels
    out += tl.program_id(0) * size
    if RUNS:
        at = tl.arange(0, N // 8) * 8
        values = decode_runs(data, index, id, at // G.pixels, at % G.pixels, at < size, G)
        tl.store(out + at[:, None] + tl.arange(0, 8)[None, :], values, (at < size)[:, None])
    else:
        at = tl.arange(0, N)
        values = decode_tile(data, index, id, at // G.pixels, at % G.pixels, at < size, G)
        tl.store(out + at, values, at < size)


def check_decoders(store, ids):
    data, index, _, g = store.archive
    size = triton.next_power_of_2(math.prod(store.shape))
    for runs in {False, g.pixels % 8 == 0}:
        out = store.xp.zeros((len(ids), *store.shape), torch.uint8)
        gather[(len(ids),)](data, index, store.xp.asarray(np.array(ids)), out, size, runs, g)
        np.testing.assert_array_equal(to_numpy(out), [store.given[id] for id in ids])


def pair(case, device, **options):
    kernels = store_for(*case, xp=torch_arrays(device), encode=encode, **options)
    return store_for(*case, **options), kernels


@pytest.mark.parametrize(
    ("case", "length"),
    [
        (((3, 16, 24), 2, 900, 30), 24),
        (((1, 67, 69), 1, 7, 50), 16),  # more than one tile, and slots run out
        (((5, 9, 7), 2, 900, 9), 12),
        (((2, 2, 4), 3, 900, 8), 30),  # plain
    ],
    ids=str,
)
def test_kernels_match_twins(case, length, kernel_device):
    twin, kernels = pair(case, kernel_device)
    for _ in exercise([twin, kernels], footage(case[0], length, case[1]), longest=11):
        assert_same_state(twin, kernels)
        check_decoders(kernels, kernels.live()[-2:])


def test_a_call_that_laps_the_ring(kernel_device):
    shape = (3, 16, 16)
    twin, kernels = pair((shape, 1, 900, 20), kernel_device, step=0)
    assert twin.archive.geometry.period > 1
    frames = footage(shape, 36, 1)
    frames[:24] = noise(shape, 24, 1)
    frames[1:24:3, :, :, 4:] = frames[:23:3, :, :, 4:]
    frames[27:30] = noise(shape, 3, 1)
    for part in (frames[:1], frames[1:], frames[:5]):
        for store in (twin, kernels):
            store.add(part)
        assert_same_state(twin, kernels)
    assert twin.archive.cursor[0] > 1.3 * twin.archive.geometry.units
    check_decoders(kernels, kernels.live())


def test_wide_words(kernel_device):
    shape = (1, 88, 96)
    twin, kernels = pair((shape, 1, 64, 200), kernel_device)
    assert twin.archive.geometry.word == 4
    for part in np.split(footage(shape, 4, 1), 2):
        for store in (twin, kernels):
            store.add(part)
        assert_same_state(twin, kernels)
    check_decoders(kernels, kernels.live())
