"""Buffers and checkpoints as sources."""

import numpy as np
import pytest
import torch

from dataset_lerobot import robot_episodes, write_lerobot
from dataset_truth import assert_episodes, stored
from gpubuf import Buffer, Field, FormatError, Image, read, read_episodes
from gpubuf.datasets import blocks


@pytest.fixture
def online():
    """Env 0 holds 2 | 3 4 5 | 6 7 and env 1 holds 102 103 104 | 105 106 107; the last are open."""
    fields = {"x": Field((), torch.bfloat16), "pixels": Image((2, 2, 2), layout="CHW")}
    buffer = Buffer(fields | {"is_first": Field((), torch.bool)}, 12, num_envs=2)
    for step in range(8):
        x = np.float32([step, 100 + step])
        pixels = np.tile(np.uint8(x)[:, None, None, None], (2, 2, 2))
        buffer.add({"x": x, "pixels": pixels, "is_first": [step % 3 == 0, step % 5 == 0]})
    return buffer


@pytest.mark.parametrize("saved", [False, True])
def test_each_envs_episodes_in_turn(online, tmp_path, monkeypatch, saved):
    monkeypatch.setattr(blocks, "STEP_BLOCK_BYTES", 250)
    online.save(tmp_path / "saved")
    source = tmp_path / "saved" if saved else online
    episodes = list(read_episodes(source))
    wanted = [[2], [3, 4, 5], [6, 7], [102, 103, 104], [105, 106, 107]]
    assert [episode["x"].tolist() for episode in episodes] == wanted
    # An open episode's last step has an action, so it must not pass for a final observation.
    assert [episode["truncated"][-1] for episode in episodes] == [0, 0, 1, 0, 1]
    buffer = read(source, episodes=[4, 1])
    assert buffer.fields.items() >= online.fields.items()
    assert buffer.steps()["pixels"][:, 0, 0, 0].tolist() == wanted[4] + wanted[1]


def test_a_dataset_survives_a_checkpoint_with_its_tasks(tmp_path):
    first = read(write_lerobot(tmp_path / "robot", robot_episodes()))
    first.save(tmp_path / "saved")
    second = read(tmp_path / "saved")
    assert_episodes([stored(second)], [stored(first)])
    assert second.extra == first.extra
    assert read(first, size=(2, 2)).fields["observation.images.cam"] == Image((2, 2, 3))


def test_a_buffer_that_moves_on_meanwhile_is_an_error(online):
    episodes = read_episodes(online)
    online.extend({key: values[:2] for key, values in online.steps().items()}, env=0)
    with pytest.raises(FormatError, match="has changed"):
        list(episodes)
