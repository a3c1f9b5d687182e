"""Random sequences of calls, made on a buffer and on the plain model alike.

`python tests/support/scenario.py 1000000` runs that many calls, and reports the process's memory.
"""

import copy
import random
import sys

import numpy as np
import torch

import gpubuf
from gpubuf import Buffer, Field, Image, Transitions
from model import Crops, Model, ModelTransitions
from random_samplers import SELECTORS, RandomSamplers

SUMS = ("reward", "discount", "mc_return", "final_discount")


class Scenario:
    def __init__(self, seed, rows=24, **buffer_options):
        self.rng = rng = random.Random(seed)
        self.rows = rows
        self.envs, self.ring = rng.choice([1, 1, 2, 3, 5]), rng.choice([1, 2, 5, 9, 17, 40])
        self.boundary_rate = rng.choice([0.02, 0.15, 0.5])
        self.lockstep = rng.random() < 0.3
        self.frame = (*rng.choice([(2, 3), (3, 8)]), rng.choice([1, 3, 4]))
        self.flags = rng.choice([["is_first"], ["is_last"], ["is_first", "is_last"]])
        self.fields = {
            "env": Field((), torch.int16),
            "step": Field((), torch.int64),
            "obs": self.image(),
            "achieved_goal": Field((2,), torch.int32),
            "desired_goal": Field((2,), torch.int32),
            "action": Field((), torch.int8),
            "reward": Field(),
            **{flag: Field((), torch.bool) for flag in (*self.flags, "terminated")},
            **({"discount": Field()} if rng.random() < 0.5 else {}),
            **({"truncated": Field()} if rng.random() < 0.5 else {}),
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
            "action": np.int8(rng.randint(0, 3)),
            "reward": np.float32(rng.randint(-8, 8)),
            "truncated": np.float32(rng.random() < 0.2),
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

    def wants_finals(self):
        return "is_last" in self.flags and not self.lockstep and self.rng.random() < 0.3

    def run_of(self, env, length, finals):
        """Steps for one env, their final observations, and what the buffer should make of them."""
        steps, observations, stored = [], [], []
        for _ in range(length):
            steps.append(step := self.step(env, len(stored)))
            final = self.step(env, len(stored) + 1)
            observations.append({k: final[k] for k in ("env", "step", "obs", "achieved_goal")})
            if finals and step["is_last"]:
                zeros = {key: np.zeros_like(value) for key, value in step.items()}
                stored += [
                    step | {"is_last": np.False_},
                    zeros | observations[-1] | {"is_last": np.True_},
                ]
            else:
                stored.append(dict(step))
        return steps, observations, stored

    def add(self):
        mask, finals = self.mask(), self.wants_finals()
        runs = [self.run_of(env, 1, finals) for env in range(self.envs)]
        steps, observations = (self.pack([run[part][0] for run in runs]) for part in (0, 1))
        self.buffer.add(steps, mask=mask, final=observations if finals else None)
        for env in self.chosen(mask):
            for step in runs[env][2]:
                self.model.add(env, step)

    def extend(self):
        rng, finals = self.rng, self.wants_finals()
        length = rng.choice([1, 2, 3, self.ring, self.ring + 1, self.ring + 4])
        some = rng.sample(range(self.envs), rng.randint(1, self.envs))
        env = None if self.lockstep else rng.choice([None, some[0], some])
        envs = range(self.envs) if env is None else np.ravel(env).tolist()
        runs = [self.run_of(e, length, finals) for e in envs]

        def values(part):
            packed = self.pack([step for run in runs for step in run[part]])
            by_time = {
                k: v.reshape(len(runs), length, *v.shape[1:]).swapaxes(0, 1)
                for k, v in packed.items()
            }
            return {k: v[:, 0] for k, v in by_time.items()} if isinstance(env, int) else by_time

        self.buffer.extend(values(0), env=env, final=values(1) if finals else None)
        for e, run in zip(envs, runs, strict=True):
            for step in run[2]:
                self.model.add(e, step)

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

    def ids(self):
        """The id of each live step, by env and number."""
        live = [self.buffer.steps(env, ["id"])["id"].tolist() for env in range(self.envs)]
        return dict(zip(self.model.live(), (id for ids in live for id in ids), strict=True))

    def episodes(self):
        model, expected, ids = self.model, self.model.episodes(), self.ids()
        steps = [[model.steps[env][n] for n in numbers] for env, numbers in expected]
        assert {key: column.tolist() for key, column in self.buffer.episodes().items()} == {
            "id": [ids[env, numbers[0]] for env, numbers in expected],
            "env": [env for env, _ in expected],
            "length": [len(numbers) for _, numbers in expected],
            "closed": [model.closed(env, numbers[0]) for env, numbers in expected],
            "return": [sum(step["reward"] for step in episode) for episode in steps],
        }
        if not expected:
            return
        index = self.rng.randrange(len(expected))
        env, numbers = expected[index]
        assert self.buffer.episode(index)["step"].tolist() == numbers
        final = model.reach(env, numbers[0], "action")[1] < numbers[-1]
        filler = final and not (steps[index][-1]["action"] or steps[index][-1]["reward"])
        if actions := [step["action"] for step in steps[index][: len(numbers) - filler]]:
            subset = [ids[env, self.rng.choice(numbers)]]
            got = (
                self.buffer.stats("action", subset=subset),
                self.buffer.quantiles("action", [0, 0.3, 1], subset=subset),
            )
            np.testing.assert_allclose(
                torch.stack(got[0]).cpu(), [np.mean(actions), np.std(actions)], 1e-6
            )
            np.testing.assert_allclose(got[1].cpu(), np.quantile(actions, [0, 0.3, 1]), 1e-6)

    def new_sampler(self):
        rng = self.rng
        kind, options, model = RandomSamplers(rng, self.model, self.frame).choose()
        selector, seed = SELECTORS[rng.choice(["uniform"] * 3 + [*SELECTORS])], rng.randrange(99)
        crosses = options.get("episodes") == "cross" or options.get("strategy") == "random"
        model.subset = None
        if not crosses and rng.random() < 0.25 and (live := self.model.live()):
            model.subset = {(env, self.model.first(env, s)) for env, s in rng.choices(live, k=3)}

        def make(buffer):
            subset = None
            if model.subset:
                subset = [
                    id
                    for (e, s), id in self.ids().items()
                    if (e, self.model.first(e, s)) in model.subset
                ]
            return kind(buffer, **options, select=selector(), subset=subset, seed=seed)

        self.samplers = [*self.samplers[-3:], (make(self.buffer), model, make)]

    def anneal(self):
        sampler, model, _ = self.rng.choice(self.samplers)
        if isinstance(sampler, Transitions):
            sampler.gamma = model.gamma = self.rng.choice([0, 0.25, 1])
            sampler.n_step = model.n_step = self.rng.choice([1, 3, 6])

    def starts_of(self, model):
        starts = model.starts()
        return [
            (e, s)
            for e, s in starts
            if not model.subset or (e, self.model.first(e, s)) in model.subset
        ]

    def sample(self):
        sampler, model, _ = self.rng.choice(self.samplers)
        starts = self.starts_of(model)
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
        named = self.ids()
        every = [named[start] for start in starts]
        assert ids.tolist() == [named[place] for place in places]
        assert sampler.starts().tolist() == every
        edges = sorted({0, len(starts) - 1, self.rng.randrange(len(starts))})
        self.check(sampler.at([every[i] for i in edges]), model, starts)

    def epoch(self):
        """With a step added halfway, it gives the starts valid before and at their turn."""
        sampler, model, _ = self.rng.choice(self.samplers)
        before, drawn = self.starts_of(model), []
        batches = sampler.epoch(size := max(1, len(before) // 2), shuffle=self.rng.random() < 0.5)
        assert len(batches) == -(-len(before) // size)
        for number, batch in enumerate(batches):
            drawn += self.check(batch, model, self.starts_of(model))[1]
            if not number:
                self.add()
        assert sorted(drawn) == sorted({*drawn[:size]} | {*before} & {*self.starts_of(model)})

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
            expected, corners = model.row(*place, got), []
            assert got.keys() == expected.keys()
            for key, value in expected.items():
                if isinstance(value, Crops):
                    frames = got[key].reshape(len(value), *got[key].shape[-3:])
                    for frame, crops in zip(frames, value, strict=True):
                        corners.append(
                            {c for c, crop in crops.items() if np.array_equal(frame, crop)}
                        )
                    assert all(corners), (key, place)
                elif key in SUMS and isinstance(model, ModelTransitions):
                    assert abs(got[key] - value) <= 1e-6 * max(1, abs(value)), (key, place)
                else:
                    assert np.array_equal(got[key], value), (key, place, got[key], value)
            if corners and model.pixels.draw == "row":
                assert set.intersection(*corners), place
            assert (ids[index] >= 0).tolist() == list(got.get("mask", [True] * ids.shape[1]))
            places.append(place)
        return torch.from_numpy(ids[:, 0].copy()).to(self.buffer.device), places

    def resize(self):
        """Go on with a copy of another capacity, and new samplers."""
        self.ring = self.model.ring = self.rng.choice([2, 9, 40])
        self.buffer = self.buffer.copy(capacity=self.ring * self.envs)
        self.model.oldest = [
            max(o, len(s) - self.ring)
            for o, s in zip(self.model.oldest, self.model.steps, strict=True)
        ]
        self.samplers, self.held = [], None
        self.settle()
        self.steps()
        self.new_sampler()

    def settle(self):
        """Where a subclass learns what the model cannot know."""

    def reopen(self):
        return copy.deepcopy(self.buffer)

    def resume(self):
        """Go on with a restored buffer and samplers, which must draw what the old ones would."""
        live = {(env, self.model.first(env, s)) for env, s in self.model.live()}
        # A subset can be named again only while all its episodes have live steps.
        self.samplers = [each for each in self.samplers if (each[1].subset or live) <= live]
        if not self.samplers:
            self.new_sampler()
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
        *(("episodes", 2), ("epoch", 1.5), ("anneal", 2), ("resize", 0.6)),
    )

    def run(self, calls):
        self.new_sampler()
        names, weights = zip(*self.WEIGHTS, strict=True)
        for name in self.rng.choices(names, weights, k=calls):
            getattr(self, name)()
        self.steps()


def scenes(count, shape=(64, 64, 3), seed=0):
    """A square that wanders over a fixed, noisy background."""
    rng = np.random.default_rng(seed)
    frames = np.repeat(rng.integers(0, 256, (1, *shape), np.uint8), count, 0)
    for frame, (y, x) in zip(frames, rng.integers(0, min(shape[:2]), (count, 2)), strict=True):
        frame[y : y + 4, x : x + 4] = rng.integers(256)
    return frames


class CompressedScenario(Scenario):
    """The model learns from the buffer how many steps left early, and checks all else."""

    def image(self):
        self.frame = self.rng.choice([(2, 3, 3), (12, 14, 1), (9, 11, 3), (8, 16, 4)])
        self.pool = scenes(6, self.frame)
        frames = self.rng.choice([6, 12, 60])
        self.floor = 0.8 * frames
        return Image(self.frame, max_bytes=self.envs * (frames * int(np.prod(self.frame)) + 48))

    def step(self, env, ahead=0):
        step = super().step(env, ahead)
        return step if self.rng.random() < 0.3 else step | {"obs": self.rng.choice(self.pool)}

    def settle(self):
        for env, steps in enumerate(self.model.steps):
            kept = len(self.buffer.steps(env, ["id"])["id"])
            assert min(self.floor, self.ring, len(steps) - self.model.oldest[env]) <= kept
            assert kept <= len(steps) - self.model.oldest[env]
            self.model.oldest[env] = len(steps) - kept

    def add(self):
        super().add()
        self.settle()

    def extend(self):
        super().extend()
        self.settle()


if __name__ == "__main__":
    import psutil

    torch.set_num_threads(1)
    rounds = int(sys.argv[1]) // 500
    for seed in range(rounds):
        Scenario(seed, rows=4).run(500)
        if (seed + 1) % max(1, rounds // 10) == 0:
            memory = psutil.Process().memory_info().rss / 1e6
            print(f"{(seed + 1) * 500:,} calls, no mismatch, {memory:.0f} MB resident", flush=True)
