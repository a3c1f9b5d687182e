"""Reach goals from sparse rewards, with hindsight and without.

    python examples/reach_goals.py

An arm has five joints of nine notches each, and an action turns one joint by a notch. The reward is
1 in exactly the goal pose, one of 59,049, so chance almost never finds it. The same DQN trains
twice on the same budget, and only the sampler differs.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from gpubuf import Buffer, Field, Hindsight, Transitions

JOINTS, NOTCHES, EPISODE = 5, 9, 40
ENVS, BATCH, UPDATES_PER_ROUND, GAMMA = 16, 256, 50, 0.9
FIELDS = {
    "achieved_goal": Field((JOINTS,), torch.int64),  # the pose, which is the whole observation
    "desired_goal": Field((JOINTS,), torch.int64),
    "action": Field((), torch.int64),
    "reward": Field(),
    "terminated": Field((), torch.bool),
    "is_first": Field((), torch.bool),
}


def reached(pose: Tensor, goal: Tensor) -> Tensor:
    """Poses [N, JOINTS] to bool [N]."""
    return (pose == goal).all(-1)


def reward(pose: Tensor, goal: Tensor) -> Tensor:
    return reached(pose, goal).float()


def values(network: nn.Module, pose: Tensor, goal: Tensor) -> Tensor:
    """The value of each action, [N, 2 * JOINTS]."""
    return network(torch.cat([pose, goal], -1) - NOTCHES / 2).sigmoid()


@torch.no_grad()
def play(network: nn.Module, envs: int, exploration: float) -> Iterator[dict[str, Tensor]]:
    """The steps [envs, ...] of one episode in each env. Reaching the goal does not reset it."""
    device = next(network.parameters()).device
    pose, goal = torch.randint(NOTCHES, (2, envs, JOINTS), device=device)
    for step in range(EPISODE):
        action = values(network, pose, goal).argmax(-1)
        explores = torch.rand(envs, device=device) < exploration
        action = torch.where(explores, torch.randint_like(action, 2 * JOINTS), action)
        turn = F.one_hot(action // 2, JOINTS) * (action[:, None] % 2 * 2 - 1)
        after = (pose + turn).clamp(0, NOTCHES - 1)
        yield {
            "achieved_goal": pose,
            "desired_goal": goal,
            "action": action,
            "reward": reward(after, goal),
            "terminated": reached(after, goal),
            "is_first": torch.full((envs,), step == 0),
        }
        pose = after


def train(name: str, sampler_for: Callable[..., Transitions], rounds: int, seed: int) -> float:
    """The share of 1,000 new goals that the trained policy reaches."""
    torch.manual_seed(seed)
    buffer = Buffer(FIELDS, 100_000, num_envs=ENVS)
    sampler = sampler_for(buffer, gamma=GAMMA)
    network = nn.Sequential(
        *(nn.Linear(2 * JOINTS, 128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.ReLU()),
        nn.Linear(128, 2 * JOINTS),
    ).to(buffer.device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for _ in trange(rounds, desc=name, unit="round"):
        for step in play(network, ENVS, exploration=0.3):
            buffer.add(step)
        target = copy.deepcopy(network).requires_grad_(False)
        for _ in range(UPDATES_PER_ROUND):
            batch = sampler.sample(BATCH)
            best = values(target, batch["next_achieved_goal"], batch["next_desired_goal"]).amax(-1)
            chosen = values(network, batch["achieved_goal"], batch["desired_goal"])
            chosen = chosen.gather(-1, batch["action"][:, None])[:, 0]
            # Values lie in [0, 1], and cross-entropy still tells the small ones apart.
            loss = F.binary_cross_entropy(chosen, batch["reward"] + batch["discount"] * best)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    successes = torch.stack([step["terminated"] for step in play(network, 1000, exploration=0)])
    return successes.any(0).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=250, help=f"of {ENVS} episodes each")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # these layers are too small to share out
    samplers = {
        "with hindsight": partial(Hindsight, reward_fn=reward, terminated_fn=reached),
        "without hindsight": Transitions,
    }
    for name, sampler_for in samplers.items():
        print(f"{name}: {train(name, sampler_for, args.rounds, args.seed):.1%} of goals reached")


if __name__ == "__main__":
    main()
