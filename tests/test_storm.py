"""The front that replaces STORM's buffer."""

import lzma
import pickle

import numpy as np
import pytest
import torch

from gpubuf import Buffer, NotReady, read
from gpubuf.storm import ReplayBuffer


def write_demonstration(path, rows, value):
    content = {
        "obs": np.full((rows, 4, 5, 3), value, np.uint8),
        "action": np.arange(rows),
        "reward": np.full(rows, -1),
        "done": np.arange(rows) == 2,
    }
    path.write_bytes(pickle.dumps(content))
    return path


def filled(steps, **options):
    replay = ReplayBuffer((4, 5, 3), 2, max_length=21, warmup_length=8, **options)
    for step in range(steps):
        assert (len(replay), replay.ready()) == (2 * min(step, 10), step > 4)
        obs = np.full((2, 4, 5, 3), step, np.uint8)
        replay.append(obs, np.full(2, step), np.ones(2), np.zeros(2, bool))
    return replay


@pytest.mark.parametrize("store_on_gpu", [False, True])
def test_demonstrations_come_last(backend, tmp_path, store_on_gpu):
    replay = filled(15, store_on_gpu=store_on_gpu)
    replay.load_trajectory(write_demonstration(tmp_path / "a.pkl", 4, 255))
    obs, action, reward, termination = sample = replay.sample(5, 3, 4)
    assert {tensor.dtype for tensor in sample} == {torch.float32}
    assert obs.shape == (8, 4, 3, 4, 5)
    assert torch.equal(obs[:5, :, 0, 0, 0].cpu(), action[:5].cpu() / 255) and (obs[5:] == 1).all()
    assert (action.diff() == 1).all() and action[:5].min() >= 5
    assert reward[:, 0].tolist() == [1] * 5 + [-1] * 3
    assert termination[5:].tolist() == [[0, 0, 1, 0]] * 3


def test_a_second_file_replaces_the_first(tmp_path):
    replay = filled(0)
    assert replay.external_buffer_length is None
    for call in (lambda: replay.sample(0, 1, 2), lambda: replay.sample_external(1, 2)):
        with pytest.raises(RuntimeError, match="load_trajectory"):
            call()
    for rows, value in ((4, 255), (6, 0)):
        replay.load_trajectory(write_demonstration(tmp_path / "a.pkl", rows, value))
        obs = replay.sample_external(2, 3)[0]
        assert (obs.dtype, obs.shape, replay.external_buffer_length) == (
            torch.uint8,
            (2, 3, 4, 5, 3),
            rows,
        )
        assert (obs == value).all() and (replay.sample(0, 2, 3)[0] == value / 255).all()


def test_a_real_demonstration_keeps_its_rows(real_data, tmp_path):
    data = lzma.decompress((real_data / "storm/Pong.pkl.xz").read_bytes())
    (tmp_path / "Pong.pkl").write_bytes(data)
    replay = ReplayBuffer((64, 64, 3), 1, max_length=10)
    replay.load_trajectory(tmp_path / "Pong.pkl")
    rows = pickle.loads(data)
    for got, key in zip(
        replay.sample_external(1, 2079), ("obs", "action", "reward", "done"), strict=True
    ):
        assert np.array_equal(got[0].cpu(), rows[key])


def test_it_follows_its_buffer_whoever_changes_or_replaces_it(backend, tmp_path):
    filled(15).buffer.save(tmp_path)
    replay = filled(3)
    assert replay.sample(9, 0, 3)[1].tolist() == [[0, 1, 2]] * 9
    replay.buffer = Buffer.load(tmp_path)
    assert (len(replay), replay.ready()) == (20, True)
    assert replay.sample(9, 0, 3)[1].min() >= 5
    steps = replay.buffer.steps()
    replay.buffer.clear()
    assert (len(replay), replay.ready()) == (0, False)
    replay.buffer.extend({key: torch.stack([v[:4]] * 2, 1) for key, v in steps.items()})
    replay.append(np.zeros((2, 4, 5, 3), np.uint8), [9, 9], [0, 0], [0, 0])
    assert replay.length == 5


def test_it_can_be_pickled_at_any_time(tmp_path):
    replay = filled(6)
    replay.load_trajectory(write_demonstration(tmp_path / "a.pkl", 7, 255))
    expected = replay.sample(1, 0, 6)
    loaded = pickle.loads(pickle.dumps(replay))
    assert (len(loaded), loaded.external_buffer_length) == (12, 7)
    assert all(map(torch.equal, loaded.sample(1, 0, 6), expected))


def test_a_warm_up_shorter_than_a_window_is_named():
    with pytest.raises(NotReady, match=r"batch_length=8 .* there are 6 in each env.*warmup_length"):
        filled(6).sample(1, 0, 8)


def test_buffers_that_do_not_fit_are_refused(tmp_path):
    replay, path = filled(3), write_demonstration(tmp_path / "a.pkl", 7, 255)
    for name, value, message in [
        ("buffer", "folder", "must be a Buffer"),
        ("buffer", replay.buffer.copy(capacity=8), "the capacity 21, not 2 and 8"),
        ("buffer", ReplayBuffer((4, 5, 3), 3, 21).buffer, "must have 2 envs"),
        ("buffer", ReplayBuffer((5, 5, 3), 2, 21).buffer, "must have the fields"),
        ("demonstrations", read(path), "like=replay.buffer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            setattr(replay, name, value)
    replay.demonstrations = read(path, like=replay.buffer)
    assert (len(replay), len(replay.sample(1, 2, 3)[0])) == (6, 3)
