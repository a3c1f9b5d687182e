"""Adding, updating and reading steps, and what is refused."""

import numpy as np
import pytest
import torch

from builders import FLAG, NUMBER, assert_same, count_on, counting, episodes, starts
from gpubuf import Buffer, Field, Image, NotReady, Windows, fields_of
from gpubuf_kernels.dtypes import NUMPY_DTYPES

FIELDS = {"obs": Image((4, 5, 3)), "action": Field((), torch.int8), "reward": Field(), "done": FLAG}


def good_step(envs=4):
    return {
        "obs": np.full((envs, 4, 5, 3), 7, np.uint8),
        "action": np.arange(envs),
        "reward": np.ones(envs),
        "done": [False] * envs,
    }


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reward": np.ones(1)}, ValueError, "'reward'.*shape"),
        ({"reward": 1.0}, ValueError, "'reward'.*shape"),
        ({"reward": [1, [2], 3, 4]}, ValueError, "'reward'"),
        ({"reward": list("abcd")}, TypeError, "'reward'"),
        ({"reward": np.ones(4, complex)}, TypeError, "'reward'"),
        ({"reward": [1e300] * 4}, ValueError, "'reward'.*overflow"),
        ({"reward": [None] * 4}, TypeError, "'reward'"),
        ({"obs": np.ones((4, 4, 5, 3), np.float32)}, TypeError, "'obs'.*uint8"),
        ({"obs": np.ones((4, 4, 5, 3), np.int64)}, TypeError, "'obs'.*uint8"),
        ({"obs": np.ones((4, 3, 4, 5), np.uint8)}, ValueError, "'obs'.*shape"),
        ({"action": np.ones(4)}, TypeError, "'action'.*lose"),
        ({"action": torch.ones(4, dtype=torch.bfloat16)}, TypeError, "'action'.*lose"),
        ({"action": [0, 0, 0, 128]}, ValueError, "'action'.*128"),
        ({"action": np.full(4, 2**63, np.uint64)}, ValueError, "'action'"),
        ({"done": [0, 1, 2, 0]}, ValueError, "'done'.*2"),
        ({"done": np.zeros(4)}, TypeError, "'done'"),
        ({"extra": np.zeros(4)}, ValueError, "unknown.*'extra'"),
        ({"done": ...}, ValueError, "missing.*'done'"),
    ],
)
def test_a_bad_step_is_refused_and_nothing_is_written(change, error, message):
    buffer = Buffer(FIELDS, 4, num_envs=4)
    buffer.add(good_step())
    before = buffer.steps(3)
    step = good_step() | {"obs": np.zeros((4, 4, 5, 3), np.uint8)} | change
    with pytest.raises(error, match=message):
        buffer.add({key: value for key, value in step.items() if value is not ...})
    assert_same(buffer.steps(3), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("given", [np.array, torch.tensor], ids=["array", "tensor"])
def test_values_too_large_for_a_float_field_are_refused_and_infinity_is_not(dtype, given):
    buffer = Buffer({"x": Field((2,), dtype)}, 4, device="cpu")
    buffer.add({"x": given(np.array([[-np.inf, np.nan]]))})
    with pytest.raises(ValueError, match=r"'x'.*overflow"):
        buffer.add({"x": given(np.array([[np.inf, 1e300]]))})
    assert len(buffer) == 1


def test_inputs_of_every_kind(backend):
    values = np.arange(6.0).reshape(2, 3)
    read_only = values.astype(np.float32)
    read_only.flags.writeable = False
    kinds = [
        *(values, values.tolist(), read_only, values.astype(">f4"), values.astype(np.int16)),
        np.asfortranarray(values),
        values[::-1, ::-1].copy()[::-1, ::-1],
        torch.tensor(values, requires_grad=True) * 1,
        torch.tensor(values).bfloat16(),
        list(torch.tensor(values)),
    ]
    buffer = Buffer({"x": Field((3,)), "y": Field((3,), torch.bfloat16)}, 100, num_envs=2)
    for value in kinds:
        buffer.add({"x": value, "y": value})
    for stored in buffer.steps(1).values():
        assert stored.tolist() == [[3, 4, 5]] * len(kinds)
        assert not stored.requires_grad


@pytest.mark.parametrize("width", [1, 3, 130, 5000])
def test_every_dtype_keeps_its_bits(backend, width):
    generator = torch.Generator().manual_seed(0)
    steps = {}
    for dtype in NUMPY_DTYPES:
        top = 2 if dtype is torch.bool else 256
        bits = torch.randint(top, (3, width * dtype.itemsize), generator=generator).byte()
        steps[str(dtype)] = bits.view(dtype)
    fields = {name: Field((width,), value.dtype) for name, value in steps.items()}
    buffer = Buffer(fields | {"is_last": FLAG}, 3)
    buffer.extend(steps | {"is_last": [0, 0, 1]}, env=0)
    batch = Windows(buffer, 4, episodes="whole").sample(1)
    for name, value in steps.items():
        got = batch[name][0].cpu().view(torch.uint8)
        assert torch.equal(got[:3], value.view(torch.uint8)), name
        assert not got[3].any()


def test_a_mapping_whose_length_is_not_its_keys():
    class Batched(dict):  # as a TensorDict is
        def __len__(self):
            return 17

    buffer = Buffer(FIELDS, 8, num_envs=4)
    buffer.add(Batched(good_step()))
    assert len(buffer) == 4


def test_nothing_is_aliased(backend):
    buffer = Buffer({"x": Field((2,))}, 1)
    given = torch.ones(1, 2, device=buffer.device)
    buffer.add({"x": given})
    given += 1
    sampler = Windows(buffer, 1)
    sampler.sample(1)["x"].zero_()
    buffer.steps()["x"].zero_()
    earlier = sampler.sample(1)
    buffer.add({"x": given})
    assert sampler.sample(1)["x"].tolist() == [[[2, 2]]]
    assert earlier["x"].tolist() == [[[1, 1]]]


def test_sizes_that_do_not_divide():
    assert len(counting(200, 100, envs=3)) == 99
    buffer = counting(200, 100, envs=32)
    assert (len(buffer), buffer.capacity) == (96, 100)
    sampler = Windows(buffer, 2, seed=0)
    batches = [sampler.sample(16)["env"] for _ in range(50)]
    assert {batch.shape for batch in batches} == {(16, 2)}
    assert torch.cat(batches).unique().tolist() == list(range(32))


def test_a_long_extend_keeps_its_newest_steps():
    assert counting(1_000_003, 5).steps()["step"].tolist() == list(range(999_998, 1_000_003))


def test_update_passes_over_ids_that_are_not_alive(backend):
    buffer, other = counting(4, 4), counting(4, 4)
    ids = buffer.steps(keys=["id"])["id"]
    count_on(buffer, 4, 6)
    stale = torch.cat([ids[:2], other.steps(keys=["id"])["id"], ids.new_tensor([-1, 0])])
    buffer.update(stale, {"step": torch.full_like(stale, 99)})
    assert buffer.steps()["step"].tolist() == [2, 3, 4, 5]
    buffer.clear()
    count_on(buffer, 0, 4)
    buffer.update(ids, {"step": [99] * 4})
    assert buffer.steps()["step"].tolist() == [0, 1, 2, 3]


def test_the_last_of_a_repeated_id_wins_in_every_field(backend):
    buffer = counting(8, 8)
    buffer.frozen = True
    batch = Windows(buffer, 4, seed=0).sample(100)
    order = torch.arange(400).reshape(100, 4)
    buffer.update(batch["id"], {"step": order, "env": -order})
    expected = [int(order[batch["step"].cpu() == step].max()) for step in range(8)]
    assert buffer.steps()["step"].tolist() == expected
    assert (-buffer.steps()["env"]).tolist() == expected


def test_update_takes_frames_as_they_are_added(backend):
    buffer = Buffer(FIELDS, 4, num_envs=4)
    buffer.add(good_step())
    frames = torch.arange(60, dtype=torch.uint8).reshape(1, 4, 5, 3)
    buffer.update(buffer.steps(2, ["id"])["id"], {"obs": frames})
    assert torch.equal(buffer.steps(2)["obs"].cpu(), frames)


def test_update_refusals():
    buffer = episodes(3)
    ids = buffer.steps(keys=["id"])["id"]
    for name in ("is_last", "terminated"):
        with pytest.raises(ValueError, match=name):
            buffer.update(ids, {"step": [9] * 3, name: [True] * 3})
    with pytest.raises(ValueError, match=r"'step'.*shape"):
        buffer.update(ids, {"step": [9]})
    with pytest.raises(TypeError, match="ids"):
        buffer.update(ids.double(), {"step": [9] * 3})
    assert buffer.steps()["step"].tolist() == [0, 1, 2]


def test_frozen_refuses_changes():
    buffer = counting(3, 5)
    buffer.frozen = True
    for call in (
        lambda: buffer.add({"step": [0], "env": [0]}),
        lambda: count_on(buffer, 0, 1),
        buffer.clear,
    ):
        with pytest.raises(RuntimeError, match="frozen"):
            call()
    assert len(buffer) == 3


def test_clear_makes_samplers_wait_again(backend):
    buffer = counting(5, 5)
    sampler = Windows(buffer, 2)
    sampler.sample(1)
    buffer.clear()
    with pytest.raises(NotReady):
        sampler.sample(1)
    count_on(buffer, 10, 12)
    assert starts(sampler, 3) == [10] * 3


def test_final_needs_its_flag_and_is_checked_first():
    with pytest.raises(ValueError, match="is_last"):
        counting(0, 5).add({"step": [0], "env": [0]}, final={"step": [1]})
    buffer = Buffer({"step": NUMBER, "is_last": FLAG}, 5)
    with pytest.raises(TypeError, match="'step'"):
        buffer.add({"step": [0], "is_last": [True]}, final={"step": [0.5]})
    rewarded = episodes(1)
    step = {key: [1] for key in rewarded.fields}
    with pytest.raises(ValueError, match="only observations"):
        rewarded.add(step, final={"step": [2], "reward": [1]})
    assert len(buffer) == 0


def test_stats_cover_the_live_steps_and_survive_an_offset(backend, monkeypatch):
    monkeypatch.setattr("gpubuf._store.episodes.CACHED_BYTES", 1 << 12)
    values = 1e9 + np.random.default_rng(0).normal(size=(150, 2, 3)) * [1, 2, 3]
    buffer = Buffer({"x": Field((3,), torch.float64)}, 200, num_envs=2)
    with pytest.raises(NotReady):
        buffer.stats("x")
    buffer.extend({"x": values})
    mean, std = buffer.stats("x")
    np.testing.assert_allclose(mean.cpu(), values[50:].mean((0, 1)), rtol=1e-14)
    np.testing.assert_allclose(std.cpu(), values[50:].std((0, 1)), rtol=1e-6)


def test_a_constant_has_no_deviation_at_all():
    buffer = Buffer({"x": Field((), torch.float64)}, 999)
    buffer.extend({"x": np.full(999, 0.1)}, env=0)
    assert [value.item() for value in buffer.stats("x")] == [0.1, 0]


def test_a_buffer_that_cannot_fit_says_why():
    with pytest.raises(
        MemoryError, match=r"(?s)obs: 12,288,000,000,000,000 bytes.*max_bytes.*store="
    ):
        Buffer({"obs": Image((64, 64, 3)), "reward": Field()}, 10**12)


def test_storage_is_within_a_percent_of_the_payload():
    buffer = Buffer({"obs": Image((64, 64, 3)), "is_first": FLAG}, 1000, num_envs=8, device="cpu")
    ledger = buffer._storage.ledger
    held = [ring.rows for ring in buffer._storage.rings.values()] + [ledger.numbers]
    held += [member for member in ledger.cursors if isinstance(member, torch.Tensor)]
    assert buffer.nbytes == sum(array.nbytes for array in held) < 1.01 * 1000 * 12_289


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Buffer({}, 10), "at least one"),
        (lambda: Buffer({"x": Field()}, 3, num_envs=4), "capacity"),
        (lambda: Buffer({"x": Field()}, 10.5), "capacity must be an integer"),
        (lambda: Buffer({"x": (3,)}, 10), "Field or Image"),
        (lambda: Buffer({"x": Field()}, 10, store="/some/folder"), "pathlib.Path"),
        (lambda: Buffer({"x": Field()}, 10, device="meta"), "device"),
        (lambda: Buffer({"is_first": Field((2,))}, 10), "'is_first'"),
        (lambda: Field((0,)), "shape"),
        (lambda: Field((), torch.complex64), "dtype"),
        (lambda: Image((3, 64, 64)), "layout='CHW'"),
        (lambda: Image((84, 84)), "three axes"),
        (lambda: counting(1, 5).steps(env=1), "env"),
        (lambda: counting(1, 5).end_episode(), "is_first"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_fields_of():
    step = {
        "rgb": np.zeros((64, 48, 3), np.uint8),
        "planar": torch.zeros(3, 64, 48, dtype=torch.uint8),
        "state": np.zeros(5),
        "reward": 0.0,
        "action": 3,
        "done": False,
    }
    assert fields_of(step, images=["rgb", "planar"]) == {
        "rgb": Image((64, 48, 3)),
        "planar": Image((3, 64, 48), layout="CHW"),
        "state": Field((5,), torch.float64),
        "reward": Field(),
        "action": NUMBER,
        "done": FLAG,
    }
    with pytest.raises(TypeError, match=r"'state'.*uint8"):
        fields_of(step, images=["state"])


def test_nested_mappings_are_joined_by_slashes():
    step = {"obs": {"arm": np.ones(2), "hand": {"open": True}}, "reward": 1.0}
    buffer = Buffer(fields_of(step), 1e1)
    buffer.add({"obs": {"arm": [[1, 2]], "hand/open": [True]}, "reward": [3]})
    stored = {name: value.tolist() for name, value in buffer.steps().items()}
    assert stored == {"obs/arm": [[1, 2]], "obs/hand/open": [True], "reward": [3]}


@pytest.mark.parametrize("flag", ["is_first", "is_last"])
def test_whole_episodes_need_no_flags(flag):
    buffer = Buffer({"step": NUMBER, flag: FLAG}, 10)
    buffer.add({"step": [0], flag: [False]})
    buffer.extend({"step": [1, 2, 3]}, env=0, episode=True)
    assert buffer.steps()[flag].nonzero().tolist() == [[0], [1 if flag == "is_first" else 3]]
    assert set(starts(Windows(buffer, 2, episodes="whole"))) == {0, 1}
    with pytest.raises(ValueError, match="env="):
        buffer.extend({"step": [1, 2, 3]}, episode=True)


def test_repr_sums_up_the_live_episodes():
    text = repr(episodes(4, 2, 3, capacity=6, rewards=np.arange(9)))
    assert "6 of 6 steps" in text
    assert "3 episodes: mean 2, min 1, median 2, max 3 steps" in text
    assert "returns: mean 11, min 3, median 9, max 21" in text


def test_envs_without_episodes_fall_out_of_step_and_back_in():
    buffer, expected = Buffer({"x": NUMBER}, 9, num_envs=3), [[], [], []]
    masks = [None] * 4 + [[1, 0, 1], None, [0, 1, 0], None, None]
    for time, mask in enumerate(masks):
        buffer.add({"x": [time, 10 + time, 20 + time]}, mask=mask)
        for env in np.flatnonzero(mask or [1, 1, 1]):
            expected[env].append(10 * env + time)
        assert [buffer.steps(env)["x"].tolist() for env in range(3)] == [e[-3:] for e in expected]
