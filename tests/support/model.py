"""A plain Python model of the buffer and its samplers, written from their documentation.

It keeps every step ever added in lists, and searches them: slow, and evidently right.
"""

from itertools import product

import numpy as np

RESULTS = ("action", "reward", "terminated", "truncated", "discount")


class Model:
    def __init__(self, envs, ring):
        self.ring = ring
        self.steps = [[] for _ in range(envs)]
        self.oldest = [0] * envs
        self.boundaries = [{0} for _ in range(envs)]  # a boundary lies before each of these

    def add(self, env, step):
        number = len(self.steps[env])
        self.steps[env].append(step)
        if step.get("is_first"):
            self.boundaries[env].add(number)
        if step.get("is_last"):
            self.boundaries[env].add(number + 1)
        self.oldest[env] = max(self.oldest[env], number + 1 - self.ring)
        self.show_boundaries(env)

    def end_episode(self, env):
        self.boundaries[env].add(len(self.steps[env]))
        self.show_boundaries(env)

    def show_boundaries(self, env):
        for number in range(len(self.steps[env]))[-2:]:
            step = self.steps[env][number]
            for flag, boundary in (("is_first", number), ("is_last", number + 1)):
                if flag in step:
                    step[flag] = np.bool_(boundary in self.boundaries[env])

    def clear(self):
        for env, steps in enumerate(self.steps):
            self.oldest[env] = len(steps)
            self.end_episode(env)

    def live(self):
        return [
            (e, s) for e, steps in enumerate(self.steps) for s in range(self.oldest[e], len(steps))
        ]

    def first(self, env, number):
        while number not in self.boundaries[env]:
            number -= 1
        return number

    def last(self, env, number):
        """The episode's last stored step."""
        while number + 1 < len(self.steps[env]) and number + 1 not in self.boundaries[env]:
            number += 1
        return number

    def closed(self, env, number):
        return self.last(env, number) + 1 in self.boundaries[env]

    def has_history(self, env, number, back):
        return max(self.first(env, number), number - back) >= self.oldest[env]

    def reach(self, env, number, key):
        """The first and last step of a field in this step's episode."""
        last, step = self.last(env, number), self.steps[env][self.last(env, number)]
        final = self.closed(env, number) and not (step["terminated"] or step.get("truncated"))
        return self.first(env, number), last - (final and key in RESULTS)

    def episodes(self):
        """The live steps of each, as (env, numbers)."""
        found = {}
        for env, number in self.live():
            found.setdefault((env, self.first(env, number)), []).append(number)
        return [(env, numbers) for (env, _), numbers in found.items()]

    def value(self, env, number, key, pixels):
        """A field as a sampler delivers it; `number` None is padding.

        A frame with a random corner comes as `Crops`, for the caller to pick from.
        """
        if key != "obs" or pixels is None:
            value = np.asarray(self.steps[env][-1 if number is None else number][key])
            return np.zeros_like(value) if number is None else value
        known = len(self.steps[env]) - 1 if number is None else number
        first = self.first(env, known)
        numbers = [max(first, known - back) for back in reversed(range(pixels.stack))]
        frame = np.concatenate([self.steps[env][n][key] for n in numbers], -1)
        if pixels.dtype.is_floating_point:
            low, high = pixels.range
            frame = frame.astype(np.float32) / np.float32(255 / (high - low)) + np.float32(low)
        if pixels.mean:
            frame = (frame - np.float32(pixels.mean[0])) / np.float32(pixels.std[0])
        frame = np.zeros_like(frame) if number is None else frame
        (height, width), (h, w) = frame.shape[:2], pixels.crop or frame.shape[:2]
        corners = [((height - h) // 2, (width - w) // 2)]
        if pixels.draw != "center":
            tops, lefts = (
                range(-pixels.shift, n + pixels.shift + 1) for n in (height - h, width - w)
            )
            corners = product(tops, lefts)
        crops = {}
        for top, left in corners:
            rows = np.clip(np.arange(h) + top, 0, height - 1)
            crop = frame[rows][:, np.clip(np.arange(w) + left, 0, width - 1)]
            crops[top, left] = crop if pixels.layout == "HWC" else crop.transpose(2, 0, 1)
        return Crops([crops])

    def at_offsets(self, env, start, key, offsets, pad, pixels):
        """A field `[*offsets.shape, ...]`, and its mask."""
        first, last = self.reach(env, start, key)
        numbers = start + np.asarray(offsets)
        mask = (numbers >= first) & (numbers <= last)
        chosen = np.where(mask | (pad != "zeros"), np.clip(numbers, first, last), None)
        values = stacked([self.value(env, n, key, pixels) for n in chosen.flat])
        if not isinstance(values, Crops):
            values = values.reshape(numbers.shape + values.shape[1:])
        return values, mask


class Crops(list):
    """For each of some frames, what every corner would give."""


def stacked(values):
    if isinstance(values[0], Crops):
        return Crops(frame for value in values for frame in value)
    return np.stack(values)


def history(pixels, offsets):
    """How far back a row reaches with these offsets."""
    stack = pixels.stack - 1 if pixels else 0
    behind = (stack * (key == "obs") - min(np.min(steps), 0) for key, steps in offsets.items())
    return max(stack, 0, *behind)


class ModelClips:
    def __init__(self, model, offsets, pad, stride, pixels):
        self.__dict__.update(locals())

    def starts(self):
        model, found = self.model, []
        for env, s in model.live():
            valid = s % self.stride == 0 and model.has_history(
                env, s, history(self.pixels, self.offsets)
            )
            for key in model.steps[env][s]:
                numbers, (first, last) = (
                    s + np.asarray(self.offsets.get(key, 0)),
                    model.reach(env, s, key),
                )
                valid &= s <= last and (model.closed(env, s) or numbers.max() <= last)
                valid &= self.pad is not None or (first <= numbers.min() and numbers.max() <= last)
            if valid:
                found.append((env, s))
        return found

    def row(self, env, start, got):
        row = {
            key: self.model.value(env, start, key, self.pixels)
            for key in self.model.steps[env][start]
        }
        for key, offsets in self.offsets.items():
            row[key], mask = self.model.at_offsets(env, start, key, offsets, self.pad, self.pixels)
            row |= {f"{key}_mask": mask} if self.pad else {}
        return row


class ModelWindows:
    def __init__(self, model, length, episodes, lag, first_only, stride, pixels, time_major):
        self.__dict__.update(locals())

    def starts(self):
        model, length = self.model, self.length
        stack = self.pixels.stack if self.pixels else 1
        back = max(stack - 1 + ("obs" in self.lag), bool(self.lag))
        found = []
        for env, s in model.live():
            within = s + length - 1 <= model.last(env, s)
            valid = {
                "cross": s + length <= len(model.steps[env]),
                "within": within,
                "pad": within or model.closed(env, s),
                "whole": model.closed(env, s) and s == model.first(env, s),
            }[self.episodes]
            if valid and s % self.stride == 0 and model.has_history(env, s, back):
                found.append((env, s))
        return found

    def row(self, env, start, got):
        model = self.model
        numbers = list(range(start, start + self.length))
        row = {}
        if self.episodes in ("pad", "whole"):
            numbers = [n if n <= model.last(env, start) else None for n in numbers]
            row["mask"] = np.array([n is not None for n in numbers])
        lagged = [None if n is None or n == model.first(env, n) else n - 1 for n in numbers]
        for key in model.steps[env][start]:
            values = [
                model.value(env, n, key, self.pixels)
                for n in (lagged if key in self.lag else numbers)
            ]
            row[key] = values[0] if key in self.first_only else stacked(values)
        return row


class ModelTransitions:
    NEXT = ("env", "step", "obs", "achieved_goal", "desired_goal")

    def __init__(
        self, model, gamma, n_step, lookahead, returns, offsets, stride, pixels, hindsight=None
    ):
        self.__dict__.update(locals())

    def starts(self):
        model = self.model
        back = history(self.pixels, self.offsets)
        return [
            (env, s)
            for env, s in model.live()
            if self.summable(env, s)
            and (model.closed(env, s) or not self.returns)
            and s % self.stride == 0
            and model.has_history(env, s, back)
        ]

    def summable(self, env, s):
        model = self.model
        return s < model.last(env, s) or (
            model.steps[env][s]["terminated"] and model.closed(env, s)
        )

    def walk(self, env, start, limit, goal=None):
        """The reward, its discount, the count, the termination and the step after."""
        model, last = self.model, self.model.last(env, start)
        total, factor, count, ended = 0.0, 1.0, 0, False
        while (
            count < limit
            and not ended
            and start + count <= last
            and self.summable(env, start + count)
        ):
            step = model.steps[env][start + count]
            reward, ended = float(step["reward"]), bool(step["terminated"])
            if goal is not None:
                after = model.steps[env][min(start + count + 1, last)]
                reward = float(
                    self.hindsight["reward_fn"](after["achieved_goal"], goal, step=after["step"])
                )
                if self.hindsight["terminated_fn"]:
                    ended = bool(self.hindsight["terminated_fn"](after["achieved_goal"], goal))
            total += factor * reward
            factor *= self.gamma * float(step.get("discount", 1))
            count += 1
        return total, factor, count, ended, min(start + count, last)

    def goals(self, env, start):
        model = self.model
        first, last = max(model.first(env, start), model.oldest[env]), model.last(env, start)
        return {
            "future": [(env, s) for s in range(min(start + 1, last), last + 1)],
            "final": [(env, last)],
            "episode": [(env, s) for s in range(first, last + 1)],
            "random": model.live(),
        }[self.hindsight["strategy"]]

    def row(self, env, start, got):
        """Random choices are read from `got`, and checked."""
        model = self.model
        row = {key: model.value(env, start, key, self.pixels) for key in model.steps[env][start]}
        for key, offsets in self.offsets.items():
            row[key], row[f"{key}_mask"] = model.at_offsets(
                env, start, key, offsets, "edge", self.pixels
            )
        goal = None
        if self.hindsight:
            row["relabelled"] = got["relabelled"]
            if got["relabelled"]:
                goal = got["desired_goal"]
                assert tuple(goal) in self.goals(env, start)
        row["reward"], factor, _, row["terminated"], after = self.walk(
            env, start, self.n_step, goal
        )
        row["discount"] = 0.0 if row["terminated"] else factor
        roles = {"next": after}
        if self.lookahead:
            reach = min(self.lookahead, model.last(env, start) - start)
            row["future_offset"] = got["future_offset"]
            assert min(1, reach) <= got["future_offset"] <= reach
            roles["future"] = start + int(got["future_offset"])
        if self.returns:
            row["mc_return"], _, count, _, roles["final"] = self.walk(env, start, np.inf)
            row["final_discount"] = self.gamma**count
        for role, number in roles.items():
            row |= {
                f"{role}_{key}": model.value(env, number, key, self.pixels) for key in self.NEXT
            }
        if goal is not None:
            row |= {key: goal for key in row if key.endswith("desired_goal")}
        return row
