"""Offline RL from ExORL-style episodes, with rewards relabelled from the simulator's state.

    pip install dm_control
    python examples/offline.py
    python examples/offline.py --data datasets/walker/proto/buffer --task walker-walk

ExORL's episodes come from exploration without a task. Each step keeps the physics state, so any
task of the same body can score it afterwards. Without --data, random episodes are collected first.
The defaults suit cartpole; larger bodies need more --updates and --width.
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("MUJOCO_GL", "disable")  # nothing is rendered

import numpy as np
import torch
from dm_control import suite
from torch import nn
from tqdm import trange

import gpubuf

Policy = Callable[[np.ndarray], np.ndarray]


def make_env(task: str, seed: int) -> Any:
    domain, _, name = task.partition("-")
    options = {"task_kwargs": {"random": seed}, "environment_kwargs": {"flat_observation": True}}
    return suite.load(domain, name, **options)


def roll_out(env: Any, policy: Policy) -> dict[str, Any]:
    """One episode in ExORL's layout: each row has the action and reward that led into it."""
    step, action, rows = env.reset(), np.zeros(env.action_spec().shape), []
    while True:
        obs = step.observation["observations"].astype(np.float32)
        results = np.array([[0], [1]] if step.first() else [[step.reward], [step.discount]], "f4")
        rows.append((obs, action.astype(np.float32), *results, env.physics.get_state()))
        if step.last():
            keys = ("observation", "action", "reward", "discount", "physics")
            return dict(zip(keys, map(np.stack, zip(*rows, strict=True)), strict=True))
        action = policy(obs)
        step = env.step(action)


def explorer(env: Any, rng: np.random.Generator) -> Policy:
    """Random actions, each held for a while: fresh ones every step would only jitter in place."""
    action = np.zeros(env.action_spec().shape)

    def act(obs: np.ndarray) -> np.ndarray:
        if rng.random() < 0.1:
            action[:] = rng.uniform(-1, 1, action.shape)
        return action

    return act


def collect(folder: Path, env: Any, episodes: int, rng: np.random.Generator) -> None:
    for index in trange(episodes, desc="collecting", unit="episode"):
        episode = roll_out(env, explorer(env, rng))
        episode["reward"][:] = 0  # exploration knows no task
        name = f"episode_{index:06}_{len(episode['action']) - 1}.npz"
        np.savez_compressed(folder / name, **episode)


def task_rewards(env: Any, episode: dict[str, np.ndarray]) -> np.ndarray:
    """The task's reward for each step, `[steps]`. Reward t follows from state t + 1."""
    states, actions = episode["physics"], episode["action"]
    rewards = np.zeros(len(states))
    for t in range(len(states) - 1):
        env.physics.set_state(states[t + 1])
        env.physics.set_control(actions[t])  # many tasks charge for effort
        env.physics.forward()
        rewards[t] = env.task.get_reward(env.physics)
    return rewards


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(),
        nn.Linear(width, width), nn.ReLU(),
        nn.Linear(width, outputs),
    )  # fmt: skip


class Agent(nn.Module):
    """TD3. On data this diverse it needs no term that keeps it near the stored actions."""

    def __init__(self, buffer: gpubuf.Buffer, width: int) -> None:
        super().__init__()
        (obs,), (actions,) = buffer.fields["obs"].shape, buffer.fields["action"].shape
        self.mean, self.std = (value.float() for value in buffer.stats("obs"))
        self.actor = mlp(obs, width, actions).append(nn.Tanh())
        self.critics = nn.ModuleList(mlp(obs + actions, width, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.to(buffer.device)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 3e-4, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), 1e-3, fused=True)

    def normal(self, obs: torch.Tensor) -> torch.Tensor:
        return (obs - self.mean) / (self.std + 1e-3)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.actor(self.normal(torch.from_numpy(obs).to(self.mean.device))).cpu().numpy()

    def update(self, batch: dict[str, torch.Tensor], *, actor_too: bool) -> None:
        def values(critics: nn.ModuleList, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
            return torch.stack([q(torch.cat([obs, action], -1))[:, 0] for q in critics])

        obs, next_obs = self.normal(batch["obs"]), self.normal(batch["next_obs"])
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(batch["action"])).clamp(-0.3, 0.3)
            future = values(self.targets, next_obs, (self.actor(next_obs) + noise).clamp(-1, 1))
            target = batch["reward"] + batch["discount"] * future.amin(0)
        error = values(self.critics, obs, batch["action"]) - target
        descend(self.critic_optimizer, error.square().mean())
        if actor_too:
            descend(self.actor_optimizer, -values(self.critics[:1], obs, self.actor(obs)).mean())
            for slow, fast in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                slow.lerp_(fast.detach(), 0.05)


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of ExORL episodes")
    parser.add_argument("--task", default="cartpole-swingup", help="a dm_control domain-task")
    parser.add_argument("--episodes", type=int, default=60, help="to collect without --data")
    parser.add_argument("--updates", type=int, default=6000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--n-step", type=int, default=5)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--evaluations", type=int, default=5, help="episodes for the final score")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # these networks are too small to gain from more
    env = make_env(args.task, args.seed)

    with tempfile.TemporaryDirectory() as folder:
        if args.data is None:
            collect(Path(folder), env, args.episodes, np.random.default_rng(args.seed))
        env.reset()
        buffer = gpubuf.read(args.data or folder, relabel=partial(task_rewards, env))
    print(buffer)

    sampler = gpubuf.Transitions(buffer, gamma=0.99, n_step=args.n_step, keys=("obs", "action"))
    agent = Agent(buffer, args.width)
    for update in trange(args.updates, desc="training", unit="update"):
        agent.update(sampler.sample(args.batch_size), actor_too=update % 2 == 1)

    steps = buffer.steps(keys=("reward", "is_first"))
    starts = steps["is_first"].cpu().numpy().nonzero()[0]
    stored = np.add.reduceat(steps["reward"].cpu().numpy(), starts)
    learnt = np.array([roll_out(env, agent.act)["reward"].sum() for _ in range(args.evaluations)])
    print(f"returns on {args.task}")
    for name, returns in {"the data": stored, "the learnt policy": learnt}.items():
        print(f"  {name}: mean {returns.mean():.0f}, best {returns.max():.0f} of {len(returns)}")


if __name__ == "__main__":
    main()
