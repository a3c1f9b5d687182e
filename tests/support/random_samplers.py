"""Samplers with random options, each beside its plain model."""

import numpy as np
import torch

import gpubuf
from gpubuf import Clips, Hindsight, Pixels, Transitions, Windows
from model import ModelClips, ModelTransitions, ModelWindows

SELECTORS = {
    "uniform": lambda: None,
    "prioritized": gpubuf.Prioritized,
    "recent": lambda: gpubuf.Recent(5),
    "online_first": gpubuf.OnlineFirst,
    "shuffled": gpubuf.Shuffled,
    "by_episode": gpubuf.ByEpisode,
}


def goal_reward(achieved, desired, step):
    return (achieved - desired).sum(-1) + step * 0.5


def goal_reached(achieved, desired):
    return (achieved == desired).all(-1)


class RandomSamplers:
    def __init__(self, rng, model, frame):
        self.rng, self.model, self.frame, self.ring = rng, model, frame, model.ring

    def choose(self):
        """A sampler's class, its options and its model."""
        common = {"stride": self.rng.choice([1, 1, 1, 2, 3]), "pixels": self.pixels()}
        return self.rng.choice([self.windows, self.clips, self.transitions])(common)

    def pixels(self):
        rng = self.rng
        form = {
            "layout": rng.choice(["CHW", "HWC", "channels_last"]),
            "stack": rng.choice([1, 1, 2, 4]),
        }
        if rng.random() < 0.4:
            crop = rng.choice([None, (2, min(self.frame[1] - 1, 4)), (1, 1)])
            form |= {
                "shift": rng.choice([0, 1]),
                "crop": crop,
                "draw": rng.choice(["frame", "row", "center"]),
            }
        scaled = Pixels(range=(-0.5, 0.5), **form), Pixels(mean=0.5, std=0.25, **form)
        return rng.choice([None, Pixels(), *scaled, Pixels(torch.uint8, **form)])

    def offsets(self, keys):
        rng = self.rng
        shapes = {
            key: rng.choice([(), (1,), (3,), (2, 2)]) for key in rng.sample(keys, rng.randint(0, 2))
        }
        reach = rng.choice([(-1, 1), (0, 3), (-3, 0), (-2, 5)])
        return {
            k: np.reshape([rng.randint(*reach) for _ in np.empty(s).flat], s)
            for k, s in shapes.items()
        }

    def windows(self, common):
        rng = self.rng
        episodes = rng.choice(["cross", "cross", "within", "pad", "whole"])
        options = common | {
            "length": rng.randint(1, min(self.ring, 6) if episodes in ("cross", "within") else 6),
            "episodes": episodes,
            "lag": rng.choice([(), (), ("reward", "terminated"), ("reward", "obs")]),
            "first_only": rng.choice([(), (), ("reward",), ("obs", "achieved_goal")]),
            "time_major": rng.random() < 0.3,
        }
        return Windows, options, ModelWindows(self.model, **options)

    def clips(self, common):
        pad = self.rng.choice(["edge", "zeros", None][: 3 if self.ring > 8 else 2])
        options = common | {
            "offsets": self.offsets(["obs", "action", "reward", "achieved_goal"]),
            "pad": pad,
        }
        return Clips, options, ModelClips(self.model, **options)

    def transitions(self, common):
        rng = self.rng
        relabels = rng.random() < 0.4
        options = common | {
            "gamma": rng.choice([0.5, 0.9, 1.0]),
            "n_step": rng.choice([1, 2, 5]),
            "lookahead": rng.choice([0, 0, 3]),
            "returns": not relabels and rng.random() < 0.4,
            "offsets": self.offsets(["obs", "action"]),
        }
        hindsight = relabels and {
            "reward_fn": goal_reward,
            "terminated_fn": rng.choice([None, goal_reached]),
            "strategy": rng.choice(["future", "final", "episode", "random"]),
            "reward_keys": ["step"],
        }
        model = ModelTransitions(self.model, **options, hindsight=hindsight)
        return Hindsight if relabels else Transitions, options | (hindsight or {}), model
