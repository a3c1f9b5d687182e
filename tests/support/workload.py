"""Every hot-path call, on tensors that lie on the buffer's device."""

import torch

from gpubuf import (
    Buffer,
    ByEpisode,
    Clips,
    Field,
    Hindsight,
    Image,
    Mix,
    OnlineFirst,
    Pixels,
    Prioritized,
    Recent,
    Transitions,
    Windows,
)

ENVS = 3
FIELDS = {
    "obs": Image((6, 5, 3)),
    "packed": Image((32, 32, 3), max_bytes=300_000),
    "tiny": Image((2, 2, 1), max_bytes=1000),  # too small to compress
    "achieved_goal": Field((2,)),
    "desired_goal": Field((2,)),
    "latent": Field((3,), torch.bfloat16),
    "reward": Field(),
    "discount": Field(),
    "terminated": Field((), torch.bool),
    "is_last": Field((), torch.bool),
}


def distance(achieved, desired):
    return -(achieved - desired).abs().sum(-1)


def near(achieved, desired):
    return distance(achieved, desired) > -50


def random_steps(length, device, generator):
    steps = {}
    for name, field in FIELDS.items():
        values = torch.rand((length, ENVS, *field.shape), generator=generator, device="cpu")
        values = values < 0.2 if field.dtype is torch.bool else values * 255
        steps[name] = values.to(device, field.dtype)
    steps["discount"] /= 255
    return steps


class Workload:
    def __init__(self, **options):
        self.buffer = buffer = Buffer(FIELDS, 40 * ENVS, num_envs=ENVS, **options)
        self.generator = torch.Generator().manual_seed(0)
        buffer.extend(random_steps(30, buffer.device, self.generator))
        self.step = {
            name: values[0]
            for name, values in random_steps(1, buffer.device, self.generator).items()
        }
        self.mask = torch.tensor([True, False, True], device=buffer.device)
        stacked = Pixels(torch.float16, (-1, 1), "channels_last", stack=2)
        padded = {"length": 4, "episodes": "pad", "time_major": True, "pixels": stacked}
        self.priorities = Prioritized()
        self.samplers = {
            "plain": Windows(buffer, 4, seed=0),
            "lagged": Windows(buffer, 4, episodes="within", lag=["reward"], stride=2, seed=1),
            "online": Windows(buffer, 4, select=OnlineFirst(), seed=2),
            "prioritized": Transitions(buffer, gamma=0.9, n_step=3, select=self.priorities, seed=3),
            "returns": Transitions(
                buffer, gamma=0.9, returns=True, lookahead=2, select=ByEpisode(), seed=4
            ),
            "hindsight": Hindsight(
                buffer, distance, gamma=0.9, n_step=3, strategy="random", terminated_fn=near, seed=5
            ),
            "clips": Clips(
                buffer,
                {"packed": [-2, 0], "obs": [[0], [1]], "reward": range(3)},
                pad="zeros",
                pixels={
                    "packed": Pixels(shift=3, crop=(28, 24), mean=[0, 1, 2], std=3, layout="HWC")
                },
                seed=8,
            ),
        }
        recent = Windows(buffer, **padded, select=Recent(5), seed=6)
        self.mix = Mix(recent, Windows(buffer, **padded, seed=7), interleave=True)

    def refill_step(self):
        """New values in the same tensors, as a captured `add` needs them."""
        for name, values in random_steps(1, self.buffer.device, self.generator).items():
            self.step[name].copy_(values[0])

    def round(self, rows):
        """Returns the batches."""
        self.buffer.add(self.step)
        self.buffer.add(self.step, mask=self.mask, final={"obs": self.step["obs"]})
        batches = {name: sampler.sample(rows) for name, sampler in self.samplers.items()}
        batches["mix"] = self.mix.sample(rows, 2)
        drawn = batches["prioritized"]
        self.priorities.update(drawn["start_id"], drawn["reward"])
        self.buffer.update(batches["plain"]["id"], {"latent": batches["online"]["latent"]})
        self.samplers["plain"].sample(rows, out=batches["plain"])
        return batches


if __name__ == "__main__":  # for compute-sanitizer: through a wrap of the rings, in both stores
    for store in ("device", "host"):
        workload = Workload(store=store)
        for _ in range(8):
            workload.refill_step()
            workload.round(5)
        print(workload.buffer)
