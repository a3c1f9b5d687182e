"""Actor processes feed one learner, at a fixed replay ratio.

    python examples/actors.py

A walker starts at the left end of a corridor and is rewarded at the right end. Each actor plays it
with the learner's Q-network and owns one env of the buffer. Kill an actor, and another takes over.
"""

import copy
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count, islice
from multiprocessing.connection import Connection, wait

import numpy as np
import torch
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn

from gpubuf import Buffer, Field, Transitions

GOAL, TIME_LIMIT, EPSILON, GAMMA = 6, 30, 0.5, 0.9
ACTORS, ROLLOUT, ROLLOUTS, BATCH = 2, 16, 200, 64
REPLAY_RATIO = 8  # transitions trained on for each one played
FIELDS = {
    "position": Field((), torch.int64),
    "action": Field((), torch.int64),
    "reward": Field(),
    "terminated": Field((), torch.bool),
    "is_last": Field((), torch.bool),
}


def play(policy: nn.Module, rng: np.random.Generator) -> Iterator[tuple]:
    """Steps without end: the values of FIELDS, and then the next position."""
    while True:
        position = 0
        for time in range(1, TIME_LIMIT + 1):
            left, right = policy(torch.tensor(position)).tolist()
            explores = left == right or rng.random() < EPSILON
            action = rng.integers(2) if explores else int(right > left)
            following = max(0, position + 2 * action - 1)
            arrived = following == GOAL
            yield position, action, arrived, arrived, arrived or time == TIME_LIMIT, following
            if arrived:
                break
            position = following


def act(learner: Connection, policy: nn.Module, seed: int) -> None:
    steps = play(policy, np.random.default_rng(seed))
    with suppress(EOFError, ConnectionError):  # the learner is gone
        while True:
            # Arrays travel by value. Tensors would be fetched from this process, which may be dead.
            learner.send([np.array(column) for column in zip(*islice(steps, ROLLOUT), strict=True)])
            learner.recv()  # waiting keeps the actors from running ahead of the learner


def collect(buffer: Buffer, policy: nn.Module) -> Iterator[int]:
    """Run one actor for each env. Add their rollouts one at a time, and yield each one's env."""
    context, seeds = mp.get_context("spawn"), count()
    # Each actor has its own pipe: one that is killed could leave a shared queue locked for good.
    actors = {}

    def start(env: int) -> None:
        ours, theirs = context.Pipe()
        process = context.Process(target=act, args=(theirs, policy, next(seeds)), daemon=True)
        process.start()
        theirs.close()  # so that the actor's death ends the pipe
        actors[ours] = env, process

    try:
        for env in range(buffer.num_envs):
            start(env)
        while True:
            for pipe in wait(list(actors)):
                env, process = actors[pipe]
                try:
                    *columns, following = pipe.recv()
                    pipe.send("go on")
                except (EOFError, OSError):
                    process.join()
                    if process.exitcode > 0:  # its successor would fail in the same way
                        raise RuntimeError(f"actor {env} failed; its error is above") from None
                    del actors[pipe]
                    # Without this, the next actor's steps would continue the dead one's episode.
                    buffer.end_episode(np.arange(buffer.num_envs) == env)
                    start(env)
                    continue
                steps = dict(zip(FIELDS, columns, strict=True))
                buffer.extend(steps, env=env, final={"position": following})
                yield env
    finally:
        for _, process in actors.values():
            process.kill()
            process.join()


def main() -> None:
    torch.manual_seed(0)
    buffer = Buffer(FIELDS, capacity=10_000, num_envs=ACTORS)
    transitions = Transitions(buffer, gamma=GAMMA)
    q = nn.Embedding.from_pretrained(torch.zeros(GOAL + 1, 2), freeze=False).to(buffer.device)
    policy = copy.deepcopy(q).cpu().share_memory()
    optimizer = torch.optim.SGD(q.parameters(), lr=1)
    played = trained = 0
    with closing(collect(buffer, policy)) as rollouts:
        for _ in islice(rollouts, ROLLOUTS):
            played += ROLLOUT
            while trained + BATCH <= REPLAY_RATIO * played:
                batch = transitions.sample(BATCH)
                best = q(batch["next_position"]).detach().amax(1)
                value = q(batch["position"]).gather(1, batch["action"][:, None])[:, 0]
                optimizer.zero_grad()
                F.mse_loss(value, batch["reward"] + batch["discount"] * best).backward()
                optimizer.step()
                trained += BATCH
            policy.load_state_dict(q.state_dict())
    print(f"Played {played} transitions and trained on {trained}.")
    print(f"The start is worth {q.weight[0].max():.3f}, of at most {GAMMA ** (GOAL - 1):.3f}.")


if __name__ == "__main__":
    main()
