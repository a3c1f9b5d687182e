"""Random sequences of calls, made on a buffer and on the plain model alike.

`python tests/scenario.py 1000000` runs that many calls, and reports the process's memory.
"""

import copy
import random
import sys

import numpy as np
import torch

import gpubuf
from gpubuf import Buffer, Field, Hindsight, Image, Pixels, Transitions, Windows
from model import Model, ModelTransitions, ModelWindows

SUMS = ("reward", "discount", "mc_return", "final_discount")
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


class Scenario:
    def __init__(self, seed, rows=24, **buffer_options):
        self.rng = rng = random.Random(seed)
        self.rows = rows
        self.envs, self.ring = rng.choice([1, 1, 2, 3, 5]), rng.choice([1, 2, 5, 9, 17, 40])
        self.boundary_rate = rng.choice([0.02, 0.15, 0.5])
        self.lockstep = rng.random() < 0.3
        self.frame = (2, 3, rng.choice([1, 3, 4]))
        self.flags = rng.choice([["is_first"], ["is_last"], ["is_first", "is_last"]])
        self.fields = {
            "env": Field((), torch.int16),
            "step": Field((), torch.int64),
            "obs": self.image(),
            "achieved_goal": Field((2,), torch.int32),
            "desired_goal": Field((2,), torch.int32),
            "reward": Field(),
            **{flag: Field((), torch.bool) for flag in (*self.flags, "terminated")},
            **({"discount": Field()} if rng.random() < 0.5 else {}),
        }
        capacity = self.ring * self.envs + rng.randrange(self.envs)
        self.buffer = Buffer(self.fields, capacity, num_envs=self.envs, **buffer_options)
        self.model = Model(self.envs, self.ring)
        self.samplers = []  # each with its model, and a function that makes it again
        self.held = None  # the ids of an earlier batch, and the steps they named

    def image(self):
        return Image(self.frame)

    def step(self, env, ahead=0):
        rng, number = self.rng, len(self.model.steps[env]) + ahead
        values = {
            "env": np.int16(env),
            "step": np.int64(number),
            "obs": np.frombuffer(rng.randbytes(np.prod(self.frame)), np.uint8).reshape(self.frame),
            "achieved_goal": np.array([env, number], np.int32),
            "desired_goal": np.array([-1, number], np.int32),
            "reward": np.float32(rng.randint(-8, 8)),
            "discount": np.float32(rng.choice([1, 1, 0.5, 0])),
            "terminated": np.bool_(rng.random() < 0.2),
            "is_first": np.bool_(rng.random() < self.boundary_rate),
            "is_last": np.bool_(rng.random() < self.boundary_rate),
        }
        return {key: values[key] for key in self.fields}

    def pack(self, steps):
        """Steps as one of the kinds of array that callers pass."""
        packed = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
        if self.rng.random() < 0.3:
            return {k: torch.from_numpy(v).to(self.buffer.device) for k, v in packed.items()}
        return packed

    def mask(self):
        if self.lockstep or self.rng.random() < 0.5:
            return None
        return [self.rng.random() < 0.6 for _ in range(self.envs)]

    def chosen(self, mask):
        return [env for env in range(self.envs) if mask is None or mask[env]]

    def add(self):
        steps, mask = [self.step(env) for env in range(self.envs)], self.mask()
        finals = None
        if "is_last" in self.flags and not self.lockstep and self.rng.random() < 0.3:
            keys = ("env", "step", "obs", "achieved_goal")
            finals = [
                {k: v for k, v in self.step(e, 1).items() if k in keys} for e in range(self.envs)
            ]
        self.buffer.add(self.pack(steps), mask=mask, final=finals and self.pack(finals))
        for env in self.chosen(mask):
            if finals and steps[env]["is_last"]:
                zeros = {key: np.zeros_like(value) for key, value in steps[env].items()}
                self.model.add(env, steps[env] | {"is_last": np.False_})
                self.model.add(env, zeros | finals[env] | {"is_last": np.True_})
            else:
                self.model.add(env, steps[env])

    def extend(self):
        length = self.rng.choice([1, 2, 3, self.ring, self.ring + 1, self.ring + 4])
        env = None if self.lockstep else self.rng.choice([None, self.rng.randrange(self.envs)])
        columns = {
            e: [self.step(e, t) for t in range(length)]
            for e in range(self.envs)
            if env in (None, e)
        }
        if env is None:
            times = zip(*columns.values(), strict=True)
            self.buffer.extend(
                self.pack([{k: np.stack([s[k] for s in t]) for k in self.fields} for t in times])
            )
        else:
            self.buffer.extend(self.pack(columns[env]), env=env)
        for env, steps in columns.items():
            for step in steps:
                self.model.add(env, step)

    def end_episode(self):
        self.buffer.end_episode(mask := self.mask())
        for env in self.chosen(mask):
            self.model.end_episode(env)

    def clear(self):
        self.buffer.clear()
        self.model.clear()

    def update(self):
        if self.held is None:
            return
        ids, places = self.held
        rewards = np.array([self.rng.randint(-8, 8) for _ in places], np.float32)
        self.buffer.update(ids, {"reward": rewards})
        for (env, number), reward in zip(places, rewards, strict=True):
            if number >= self.model.oldest[env]:
                self.model.steps[env][number]["reward"] = reward

    def steps(self):
        env = self.rng.randrange(self.envs)
        expected = self.model.steps[env][self.model.oldest[env] :]
        for key, got in self.buffer.steps(env).items():
            assert got.tolist() == [step[key].tolist() for step in expected], key
        assert len(self.buffer) == len(self.model.live())

    def new_sampler(self):
        rng = self.rng
        form = {
            "layout": rng.choice(["CHW", "HWC", "channels_last"]),
            "stack": rng.choice([1, 1, 2, 4]),
        }
        common = {
            "stride": rng.choice([1, 1, 1, 2, 3]),
            "pixels": rng.choice(
                [None, Pixels(), Pixels(range=(-0.5, 0.5), **form), Pixels(torch.uint8, **form)]
            ),
        }
        if rng.random() < 0.6:
            episodes = rng.choice(["cross", "cross", "within", "pad", "whole"])
            options = common | {
                "length": rng.randint(
                    1, min(self.ring, 6) if episodes in ("cross", "within") else 6
                ),
                "episodes": episodes,
                "lag": rng.choice([(), (), ("reward", "terminated"), ("reward", "obs")]),
                "first_only": rng.choice([(), (), ("reward",), ("obs", "achieved_goal")]),
                "time_major": rng.random() < 0.3,
            }
            kind, model = Windows, ModelWindows(self.model, **options)
        else:
            relabels = rng.random() < 0.4
            options = common | {
                "gamma": rng.choice([0.5, 0.9, 1.0]),
                "n_step": rng.choice([1, 2, 5]),
                "lookahead": rng.choice([0, 0, 3]),
                "returns": not relabels and rng.random() < 0.4,
            }
            hindsight = relabels and {
                "reward_fn": goal_reward,
                "terminated_fn": rng.choice([None, goal_reached]),
                "strategy": rng.choice(["future", "final", "episode", "random"]),
                "reward_keys": ["step"],
            }
            model = ModelTransitions(self.model, **options, hindsight=hindsight)
            kind, options = Hindsight if relabels else Transitions, options | (hindsight or {})
        selector, seed = SELECTORS[rng.choice(["uniform"] * 3 + [*SELECTORS])], rng.randrange(99)

        def make(buffer):
            return kind(buffer, **options, select=selector(), seed=seed)

        self.samplers = [*self.samplers[-3:], (make(self.buffer), model, make)]

    def sample(self):
        sampler, model, _ = self.rng.choice(self.samplers)
        starts = model.starts()
        assert sampler.ready() == bool(starts)
        if not starts:
            try:
                sampler.sample(1)
            except gpubuf.NotReady:
                return
            raise AssertionError("sampled from nothing")
        batch = sampler.sample(self.rows)
        ids, places = self.check(batch, model, starts)
        self.held = ids, places
        if isinstance(sampler.selector, gpubuf.Prioritized):
            assert torch.equal(batch["start_id"], ids)
            sampler.selector.update(ids, [self.rng.random() * 5 for _ in places])
        # The set of starts itself: every start of the model is accepted, and there are no others.
        live = [self.buffer.steps(env, ["id"])["id"].tolist() for env in range(self.envs)]
        every = [live[env][number - self.model.oldest[env]] for env, number in starts]
        edges = sorted({0, len(starts) - 1, self.rng.randrange(len(starts))})
        self.check(sampler.at([every[i] for i in edges]), model, starts)
        assert sampler.starts().tolist() == every

    def check(self, batch, model, starts):
        arrays = {key: value.cpu().numpy() for key, value in batch.items()}
        if getattr(model, "time_major", False):
            flat = (*model.first_only, "weight", "start_id")
            arrays = {k: v if k in flat else v.swapaxes(0, 1) for k, v in arrays.items()}
        ids = arrays.pop("id").reshape(len(arrays["env"]), -1)
        arrays.pop("weight", None), arrays.pop("start_id", None)
        places = []
        for index in range(len(ids)):
            got = {key: value[index] for key, value in arrays.items()}
            place = int(got["env"].flat[0]), int(got["step"].flat[0])
            assert place in starts
            expected = model.row(*place, got)
            assert got.keys() == expected.keys()
            for key, value in expected.items():
                if key in SUMS and isinstance(model, ModelTransitions):
                    assert abs(got[key] - value) <= 1e-6 * max(1, abs(value)), (key, place)
                else:
                    assert np.array_equal(got[key], value), (key, place, got[key], value)
            assert (ids[index] >= 0).tolist() == list(got.get("mask", [True] * ids.shape[1]))
            places.append(place)
        return torch.from_numpy(ids[:, 0].copy()).to(self.buffer.device), places

    def reopen(self):
        return copy.deepcopy(self.buffer)

    def resume(self):
        """Go on with a restored buffer and samplers, which must draw what the old ones would."""
        states = [sampler.state_dict() for sampler, _, _ in self.samplers]
        self.buffer = self.reopen()
        for index, (old, model, make) in enumerate(self.samplers):
            new = make(self.buffer)
            new.load_state_dict(states[index])
            self.samplers[index] = new, model, make
            if old.ready():
                expected, got = old.sample(self.rows), new.sample(self.rows)
                assert all(torch.equal(expected[key], got[key]) for key in expected)

    WEIGHTS = (
        *(("add", 50), ("extend", 6), ("end_episode", 3), ("clear", 0.6), ("update", 4)),
        *(("steps", 3), ("new_sampler", 5), ("sample", 22), ("resume", 1.5)),
    )

    def run(self, calls):
        self.new_sampler()
        names, weights = zip(*self.WEIGHTS, strict=True)
        for name in self.rng.choices(names, weights, k=calls):
            getattr(self, name)()
        self.steps()


if __name__ == "__main__":
    import psutil

    torch.set_num_threads(1)
    rounds = int(sys.argv[1]) // 500
    for seed in range(rounds):
        Scenario(seed, rows=4).run(500)
        if (seed + 1) % max(1, rounds // 10) == 0:
            memory = psutil.Process().memory_info().rss / 1e6
            print(f"{(seed + 1) * 500:,} calls, no mismatch, {memory:.0f} MB resident", flush=True)
