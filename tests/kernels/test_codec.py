"""The codec, against the frames that went in and a decoder written from the format page."""

import math
import re

import numpy as np
import pytest
import torch

from gpubuf import Buffer, Image
from gpubuf_kernels.codec.archive import first_unit, layout, plan
from gpubuf_kernels.dtypes import to_numpy


def footage(shape, length, envs, seed=0):
    """uint8 [length, envs, *shape] over HWC memory: stills, sprites, scrolling, cuts and noise."""
    rng = np.random.default_rng(seed)
    channels, height, width = shape
    frames = np.empty((length, envs, height * width, channels), np.uint8)
    for env in range(envs):
        for t in range(length):
            event = rng.choice(["still", "scroll", "cut", "noise", *["sprite"] * 6])
            if t == 0 or event == "cut":
                tiles = rng.integers(0, 256, (5, 8, channels), np.uint8)
                scene = tiles[rng.integers(0, 5, height * width // 8 + 1)].reshape(-1, channels)
                scene = scene[: height * width]
            elif event == "scroll":
                scene = np.roll(scene, 8, 0)
            elif event == "sprite":
                spots = rng.integers(0, len(scene), 1 + len(scene) // 200)
                scene[spots, rng.integers(channels)] = rng.integers(256)
            frames[t, env] = rng.integers(0, 256, scene.shape) if event == "noise" else scene
    return frames.reshape(length, envs, height, width, channels).transpose(0, 1, 4, 2, 3)


def noise(shape, length, envs):
    return np.random.default_rng(0).integers(0, 256, (length, envs, *shape), np.uint8)


class Store:
    """A buffer of compressed frames, with a record of what it was given."""

    def __init__(self, shape, envs, capacity, max_bytes, step=None):
        image = Image((*shape[1:], shape[0]), max_bytes=max_bytes)
        self.buffer = Buffer({"obs": image}, capacity, num_envs=envs)
        self.ledger, self.archive = (
            self.buffer._storage.ledger,
            self.buffer._storage.rings["obs"].archive,
        )
        self.ledger.resume(np.arange(envs) + (2**62 // envs if step is None else step) * envs, None)
        self.envs, self.given, self.head, self.oldest = (
            envs,
            {},
            self.ledger.head,
            self.ledger.oldest,
        )

    def add(self, frames, mask=None, env=None):
        envs = np.arange(self.envs) if env is None else np.array([env])
        if mask is not None:
            envs, frames = envs[mask], frames[:, mask]
        for i, first in enumerate(self.head[envs].tolist()):
            self.given |= {first + t * self.envs: frame for t, frame in enumerate(frames[:, i])}
        values = frames.transpose(0, 1, 3, 4, 2)
        if len(frames) == 1 and len(envs) == self.envs:
            self.buffer.add({"obs": values[0]})
        elif len(envs):  # in blocks, since `extend` would pass over steps that are soon gone
            for start in range(0, len(values), self.ledger.ring):
                self.buffer.extend({"obs": values[start : start + self.ledger.ring]}, env=envs)

    def live(self):
        bounds = zip(self.oldest.tolist(), self.head.tolist(), strict=True)
        return [id for oldest, head in bounds for id in range(oldest, head, self.envs)]

    def state(self):
        return [to_numpy(array) for array in (*self.archive[:3], self.oldest)]

    def check(self):
        frames = [frame for env in range(self.envs) for frame in self.buffer.steps(env)["obs"]]
        for frame, id in zip(frames, self.live(), strict=True):
            assert np.array_equal(frame.cpu().permute(2, 0, 1), self.given[id])


def assert_same_state(one, other):
    for mine, theirs in zip(one.state(), other.state(), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def exercise(stores, frames, longest, seed=0):
    """Feeds all stores alike, in calls of every kind, and yields after each."""
    rng, envs, start = np.random.default_rng(seed), frames.shape[1], 0
    while start < len(frames):
        chunk = frames[start : start + rng.choice([1, 1, 2, 5, longest])]
        start += len(chunk)
        kind = rng.choice(["all", "masked", "one", "clear", "evict"], p=[0.4, 0.25, 0.15, 0.1, 0.1])
        mask, env = rng.random(envs) < 0.6, int(rng.integers(envs))
        for store in stores:
            if kind == "clear":
                store.head += 1001 * envs
                store.oldest[...] = store.head
            if kind == "evict":  # as another compressed field would
                store.oldest[...] = torch.maximum(store.oldest, store.head - 2 * envs)
            if kind == "one":
                store.add(chunk[:, env : env + 1], env=env)
            else:
                store.add(chunk, mask if kind == "masked" else None)
        yield


def documented_decode(archive, id):
    """One frame's planar bytes, by docs/compression-format.md alone."""
    g, env = archive.geometry, id % archive.geometry.envs

    def unit(u):
        return archive.data[env * g.units + u % g.units].numpy().tobytes()

    def word(record, w):
        u, byte = divmod(w * g.word, g.unit)
        return int.from_bytes(unit(record + u)[byte : byte + g.word], "little")

    if g.period == 0:
        return unit(id // g.envs)
    key, packed = archive.entries[id % (g.envs * g.slots)].tolist()
    raw_key, literals, offset = packed >> 6 & 1, packed % 2**32 >> 7, packed >> 32
    blocks = []
    for b in range(g.blocks):
        run, bit = divmod(b, 8 * g.word)
        if literals == g.blocks:
            p = offset + b
        elif (mask := word(key + offset, 2 * run)) >> bit & 1:
            rank = word(key + offset, 2 * run + 1)
            p = word(key + offset, g.header + rank + (mask % 2**bit).bit_count())
        else:
            p = b if raw_key else word(key, g.header + b)
        blocks.append(unit(key + p))
    planes = (b"".join(block[8 * c : 8 * c + 8] for block in blocks) for c in range(g.channels))
    return b"".join(plane[: g.pixels] for plane in planes)


# Shape, envs, capacity, and the budget in raw frames an env.
CASES = [
    ((3, 64, 64), 2, 1000, 12),
    ((3, 16, 16), 3, 9000, 40),
    ((1, 21, 37), 3, 60, 500),
    ((4, 13, 11), 1, 500, 25),
    ((9, 5, 7), 2, 500, 300),
    ((3, 8, 8), 4, 4, 9),
    ((1, 1, 1), 3, 900, 50),
    ((2, 3, 5), 2, 900, 8),
]


def store_for(shape, envs, capacity, frames, **options):
    return Store(shape, envs, capacity, envs * frames * math.prod(shape), **options)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_round_trip(case, use):
    use("cpu")
    store = store_for(*case)
    for _ in exercise([store], footage(case[0], 300, case[1]), longest=45):
        store.check()
        for id in store.live()[::29]:
            assert documented_decode(store.archive, id) == store.given[id].tobytes()


def pair(case, use, **options):
    """The same store for the twin and for the kernel."""
    kernel = store_for(*case, **options)
    use("cpu")
    return store_for(*case, **options), kernel


@pytest.mark.parametrize(
    ("case", "length"),
    [
        (((3, 16, 24), 2, 900, 30), 24),
        pytest.param(((1, 37, 39), 1, 7, 50), 16, marks=pytest.mark.varied),  # tiles, and few slots
        pytest.param(((5, 9, 7), 2, 900, 9), 12, marks=pytest.mark.varied),
        pytest.param(((2, 2, 4), 3, 900, 8), 30, marks=pytest.mark.varied),  # plain
    ],
    ids=str,
)
def test_the_kernel_writes_the_bytes_of_its_twin(case, length, device_backend, use):
    twin, kernel = pair(case, use)
    for _ in exercise([twin, kernel], footage(case[0], length, case[1]), longest=11):
        assert_same_state(twin, kernel)
    kernel.check()


@pytest.mark.varied
def test_a_call_that_laps_the_ring(device_backend, use):
    shape = (3, 16, 16)
    twin, kernel = pair((shape, 1, 900, 20), use, step=0)
    assert twin.archive.geometry.period > 1
    frames = footage(shape, 36, 1)
    frames[:24] = noise(shape, 24, 1)
    frames[1:24:3, :, :, 4:] = frames[:23:3, :, :, 4:]
    frames[27:30] = noise(shape, 3, 1)
    for part in (frames[:1], frames[1:], frames[:5]):
        for store in (twin, kernel):
            store.add(part)
        assert_same_state(twin, kernel)
    assert twin.archive.cursor[0] > 1.3 * twin.archive.geometry.units
    kernel.check()


@pytest.mark.varied
def test_wide_words(device_backend, use):
    shape = (1, 88, 96)
    twin, kernel = pair((shape, 1, 64, 200), use)
    assert twin.archive.geometry.word == 4
    for part in np.split(footage(shape, 4, 1), 2):
        for store in (twin, kernel):
            store.add(part)
        assert_same_state(twin, kernel)
    kernel.check()


@pytest.mark.parametrize(("shape", "word"), [((3, 224, 224), 4), ((1, 64, 128), 2)])
def test_pointers_use_their_whole_width(shape, word):
    store = store_for(shape, 1, 64, 200, step=0)
    assert (store.archive.geometry.word, store.archive.geometry.period) == (word, 64)
    frames = noise(shape, 64, 1)
    frames[-1] = np.roll(frames[-2], 1, 2)  # its blocks lie at the far end of the group
    store.add(frames)
    store.check()
    assert store.archive.cursor[0] < 64 * store.archive.geometry.blocks  # not all raw
    assert documented_decode(store.archive, 63) == frames[-1].tobytes()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_bytes_do_not_depend_on_calls(case):
    frames = footage(case[0], 150, case[1])
    whole, single, by_env = (store_for(*case) for _ in range(3))
    whole.add(frames)
    for step in frames:
        single.add(step[None])
    for env in range(case[1]):
        for part in np.array_split(frames[:, env : env + 1], 7):
            by_env.add(part, env=env)
    assert_same_state(whole, single)
    assert_same_state(whole, by_env)
    whole.check()


def test_many_envs_are_encoded_in_batches_and_share_the_twins_memory(monkeypatch):
    frames, mask = footage((3, 16, 16), 20, 5), np.array([1, 0, 1, 1, 1], bool)
    stores = []
    for _ in range(2):
        stores.append(store := store_for((3, 16, 16), 5, 500, 50))
        store.add(frames)
        store.add(frames[:1])
        store.add(frames, mask)
        monkeypatch.setattr(
            "gpubuf._store.writer.MOST_BUCKETS", 2 << store.archive.geometry.hash_bits
        )
        monkeypatch.setattr("gpubuf_kernels.codec.encode_twin.MEMO_BYTES", 1)
    assert_same_state(*stores)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_live_rows_and_units_are_the_whole_state(case):
    frames = footage(case[0], 120, case[1])
    original, restored = store_for(*case), store_for(*case)
    g = original.archive.geometry
    for _ in exercise([original, restored], frames, longest=20):
        first = first_unit(restored.archive, restored.oldest, restored.head)
        bounds = enumerate(zip(first.tolist(), restored.archive.cursor.tolist(), strict=True))
        units = [env * g.units + u % g.units for env, span in bounds for u in range(*span)]
        assert len(set(units)) == len(units)
        rows = [id % (g.slots * g.envs) for id in restored.live()]
        for name, needed in (("data", units), ("entries", rows)):
            array = getattr(restored.archive, name)
            np.testing.assert_array_equal(array[needed], getattr(original.archive, name)[needed])
            array[np.setdiff1d(np.arange(len(array)), needed)] = 0
        assert restored.live() == original.live()
        restored.check()


def test_steps_leave_only_when_they_must():
    store = store_for((3, 32, 32), 1, 10**6, 30)
    g, index = store.archive.geometry, store.archive.entries
    evictions = 0
    for step in footage((3, 32, 32), 400, 1):
        before = int(store.oldest[0])
        store.add(step[None])
        if store.oldest[0] > before:
            evictions += 1
            assert index[(store.oldest[0] - 1) % g.slots, 0] < store.archive.cursor[0] - g.units
    assert evictions > 10


def test_repetition_in_time_and_space_is_stored_once():
    row = noise((3, 1, 64), 1, 1)
    frames = np.concatenate([np.roll(row, 8 * t, -1).repeat(64, -2) for t in range(64)])
    store = store_for((3, 64, 64), 1, 64, 200)
    store.add(frames)
    literals = store.archive.entries[:, 1] % 2**32 >> 7
    assert literals.sum() == 8


@pytest.mark.parametrize("shape", [(3, 64, 64), (3, 9, 9), (1, 12, 11), (1, 2, 3)], ids=str)
@pytest.mark.parametrize("frames", [14, 23, 61, 170])
def test_noise_keeps_four_fifths(shape, frames):
    store = store_for(shape, 1, 10**5, frames)
    for added, step in enumerate(noise(shape, frames + 70, 1), 1):
        store.add(step[None])
        assert len(store.live()) >= min(added, 0.8 * frames)
    store.check()


def test_every_accepted_budget_is_kept_and_holds_enough():
    rng = np.random.default_rng(0)
    for _ in range(3000):
        shape = tuple(int(size) for size in 2 ** rng.uniform(0, (3, 8, 8)))
        envs, steps, frame = int(rng.integers(1, 9)), int(2 ** rng.uniform(0, 20)), math.prod(shape)
        with pytest.raises(ValueError, match="smallest budget") as refusal:
            plan(shape, envs, envs * steps, 0)
        smallest = int(re.findall(r"\d+", str(refusal.value))[-1])
        with pytest.raises(ValueError):
            plan(shape, envs, envs * steps, smallest - 1)
        for budget in (smallest, int(smallest * 2 ** rng.uniform(0, 12))):
            g = plan(shape, envs, envs * steps, budget)
            assert sum(math.prod(s) * t.itemsize for s, t in layout(g).values()) <= budget
            kept = min(g.slots, g.units // g.blocks - g.period + 1 if g.period else g.units)
            assert min(steps, 0.8 * budget / frame / envs) <= kept <= g.slots <= steps
            assert g.units <= (steps + 63) * max(g.blocks, 1)
