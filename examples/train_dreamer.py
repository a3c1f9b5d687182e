"""Train a Dreamer-style recurrent world model that survives being killed.

    python examples/train_dreamer.py --run runs/dreamer

Kill it at any moment and repeat the command: it goes on from its last checkpoint, on a CPU bit for
bit. Pendulums are pushed at random and show their angle but not their speed, so the model has to
remember. Each step is stored with the model's latent. A window starts from the latent stored just
before it instead of from zeros, and the latents that training computes are written back.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from tqdm import tqdm

from gpubuf import Buffer, Field, OnlineFirst, Windows

ENVS, EPISODE, CAPACITY = 8, 100, 20_000
BATCH, LENGTH = 32, 16
MEMORY, NOISY, WIDTH = 64, 8, 128  # a latent is the recurrent state, then the stochastic one
FIELDS = {
    "obs": Field((2,)),
    "action": Field((1,)),
    "reward": Field(),
    "is_first": Field((), torch.bool),
    "latent": Field((MEMORY + NOISY,)),
}
Batch = dict[str, Tensor]


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs))


def normal(parameters: Tensor) -> Normal:
    mean, spread = parameters.chunk(2, -1)
    return Normal(mean, F.softplus(spread) + 0.05, validate_args=False)


class RecurrentModel(nn.Module):
    """A recurrent state-space model. Each step comes with the action and reward that led to it."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(NOISY + 1, MEMORY)
        self.prior = mlp(MEMORY, 2 * NOISY)
        self.posterior = mlp(MEMORY + 2, 2 * NOISY)
        self.decoder = mlp(MEMORY + NOISY, 3)  # the observation, then the reward

    def advance(self, latent: Tensor, action: Tensor) -> Tensor:
        memory, noisy = latent.split([MEMORY, NOISY], -1)
        return self.cell(torch.cat([noisy, action], -1), memory)

    def observe(
        self, latent: Tensor, action: Tensor, obs: Tensor, is_first: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One step, all [B, ...]: the next latent, and the parameters of its posterior."""
        kept = ~is_first[:, None]
        memory = self.advance(latent * kept, action * kept)
        posterior = self.posterior(torch.cat([memory, obs], -1))
        return torch.cat([memory, normal(posterior).rsample()], -1), posterior

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss of windows [T, B, ...], and their latents [T, B, MEMORY + NOISY]."""
        latent, steps = batch["latent"], []
        for step in zip(batch["action"], batch["obs"], batch["is_first"], strict=True):
            latent, posterior = self.observe(latent, *step)
            steps.append((latent, posterior))
        latents, posteriors = map(torch.stack, zip(*steps, strict=True))
        kl = kl_divergence(normal(posteriors), normal(self.prior(latents[..., :MEMORY])))
        target = torch.cat([batch["obs"], batch["reward"][..., None]], -1)
        error = (self.decoder(latents) - target).square()
        return 100 * error.sum(-1).mean() + kl.sum(-1).mean(), latents.detach()

    @torch.no_grad()
    def imagine(self, latent: Tensor, actions: Tensor) -> Tensor:
        """The observations [T, B, 2] that actions [T, B, 1] lead to, without seeing any."""
        latents = []
        for action in actions:
            memory = self.advance(latent, action)
            latent = torch.cat([memory, normal(self.prior(memory)).mean], -1)
            latents.append(latent)
        return self.decoder(torch.stack(latents))[..., :2]


class Pendulums(nn.Module):
    """The envs and what the model remembers of them. As a module, they have a `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.angle = nn.Buffer(torch.zeros(ENVS))
        self.speed = nn.Buffer(torch.zeros(ENVS))
        self.age = nn.Buffer(torch.zeros(ENVS, dtype=torch.int64))
        self.action = nn.Buffer(torch.zeros(ENVS, 1))
        self.latent = nn.Buffer(torch.zeros(ENVS, MEMORY + NOISY))

    @torch.no_grad()
    def play(self, model: RecurrentModel, buffer: Buffer, steps: int) -> None:
        for _ in range(steps):
            is_first = self.age % EPISODE == 0
            self.angle = torch.where(is_first, torch.rand_like(self.angle) * math.tau, self.angle)
            self.speed = torch.where(is_first, torch.randn_like(self.speed), self.speed)
            obs = torch.stack([self.angle.cos(), self.angle.sin()], -1)
            self.latent, _ = model.observe(self.latent, self.action, obs, is_first)
            self.action = 2 * torch.rand_like(self.action) - 1
            self.speed += 0.1 * (4 * self.action[:, 0] - 6 * self.angle.sin() - 0.2 * self.speed)
            self.angle += 0.1 * self.speed
            self.age += 1
            reward = -self.angle.cos()  # the height that the action led to
            step = {"obs": obs, "action": self.action, "reward": reward, "is_first": is_first}
            buffer.add(step | {"latent": self.latent})


def windows(buffer: Buffer, select: OnlineFirst | None = None) -> Windows:
    """A field in both `lag` and `first_only` comes from the step before the window, as [B, ...]."""
    lag = ("action", "reward", "latent")
    return Windows(buffer, LENGTH, lag=lag, first_only=("latent",), time_major=True, select=select)


def evaluate(model: RecurrentModel, device: torch.device) -> None:
    """Predict fresh episodes from a stored latent and the actions alone."""
    buffer = Buffer(FIELDS, 4 * EPISODE * ENVS, num_envs=ENVS)
    Pendulums().to(device).play(model, buffer, 4 * EPISODE)
    batch = windows(buffer).sample(1024)
    unbroken = ~batch["is_first"].any(0)  # nothing can predict a reset
    start, actions, obs = batch["latent"], batch["action"], batch["obs"]
    guesses = {
        "from the stored latent": model.imagine(start, actions),
        "from a zero latent": model.imagine(torch.zeros_like(start), actions),
        "repeating the first observation": obs[:1],
    }
    print(f"squared error over {LENGTH} open-loop steps:")
    for name, guess in guesses.items():
        print(f"  {name}: {(guess - obs)[:, unbroken].square().sum(-1).mean():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--run", type=Path, default=Path("runs/dreamer"), help="for checkpoints")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--save-every", type=int, default=250, help="updates")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # these layers are too small to share out

    if (args.run / "manifest.json").exists():
        buffer = Buffer.load(args.run)
    else:
        buffer = Buffer(FIELDS, CAPACITY, num_envs=ENVS)
    state, done = buffer.extra, 0
    model, envs = RecurrentModel().to(buffer.device), Pendulums().to(buffer.device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    sampler = windows(buffer, OnlineFirst())
    parts = {"model": model, "optimizer": optimizer, "envs": envs, "sampler": sampler}
    if state:
        for name, part in parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["random"])
        done = state["update"]
        print(f"resumed at update {done}, with {len(buffer)} steps", flush=True)
    else:
        envs.play(model, buffer, EPISODE)

    for update in tqdm(range(done + 1, args.updates + 1), initial=done, total=args.updates):
        envs.play(model, buffer, 1)
        batch = sampler.sample(BATCH)
        loss, latents = model(batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()
        buffer.update(batch["id"], {"latent": latents})
        if update % args.save_every == 0 or update == args.updates:
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"update": update, "random": torch.get_rng_state()}
            buffer.save(args.run, extra=state)  # one atomic step for the buffer and the rest
            tqdm.write(f"saved update {update}, loss {loss.item():.2f}")
    evaluate(model, buffer.device)


if __name__ == "__main__":
    main()
