"""The manual's recipe for TorchRL, with a real collector."""

import re

import pytest
import torch

pytest.importorskip("torchrl")
gym = pytest.importorskip("gymnasium")

from torchrl.collectors import Collector  # noqa: E402
from torchrl.envs import GymWrapper, SerialEnv  # noqa: E402


class Falling(gym.Wrapper):
    """A pendulum whose episodes also terminate."""

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, bool(action[0] > 1.4), truncated, info


def run_recipe(root, languages):
    """The `py` block needs TorchRL, and so the test of all pages passes over it."""
    section = (root / "docs/stacks.md").read_text("utf-8").split("\n## TorchRL")[1]
    namespace = {}
    for block in re.findall(rf"^```(?:{languages})\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        exec(block, namespace)
    return namespace


def test_the_loop_runs(root):
    recipe = run_recipe(root, "python|py")
    assert recipe["buffer"].episodes()["length"].tolist() == [201, 56] * 2


@pytest.mark.parametrize("resets", [False, True])
def test_the_buffer_gives_the_collectors_transitions(root, resets):
    torch.manual_seed(0)
    recipe, kept = run_recipe(root, "python"), []
    envs = SerialEnv(2, lambda: GymWrapper(Falling(gym.make("Pendulum-v1", max_episode_steps=5))))
    envs.set_seed(0)
    for rollout in Collector(envs, frames_per_batch=16, total_frames=64, reset_at_each_iter=resets):
        if resets:
            rollout["next", "done"][:, -1] = True
        recipe["feed"](recipe["buffer"], rollout)
        kept.append(rollout.clone())

    steps, followed = torch.cat(kept, 1), torch.ones(2, 32, dtype=torch.bool)
    followed[:, -1] = steps["next", "done"][:, -1, 0]  # else its next observation is yet to come
    steps = steps[followed]
    assert steps["next", "done"].sum() > steps["next", "terminated"].sum() > 0
    batch = recipe["transitions"].at(recipe["transitions"].starts())
    for key in ("observation", "action"):
        assert torch.equal(batch[key].cpu(), steps[key])
    assert torch.equal(batch["next_observation"].cpu(), steps["next", "observation"])
    for key in ("reward", "terminated"):
        assert torch.equal(batch[key].cpu(), steps["next", key])
