"""What each process does in test_distributed.py: `ranks.py JOB FOLDER RANK WORLD_SIZE`."""

import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from builders import FLAG, NUMBER, counting
from gpubuf import Buffer, Image, Mix, Prioritized, Windows, distributed
from gpubuf.checkpoint.folder import Folder


def steps_of(env, start, stop):
    step = np.arange(start, stop)
    frames = np.broadcast_to((step + env)[:, None, None, None], (len(step), 16, 16, 3)).astype(
        np.uint8
    )
    return {
        "env": step * 0 + env,
        "step": step,
        "obs": frames,
        "packed": frames,
        "is_last": step % 5 == 4,
    }


def assert_holds(buffer, envs):
    """Env e was given 12 + e steps, of which its ring keeps 10, and a boundary before step 11."""
    assert buffer.num_envs == len(envs)
    for slot, env in enumerate(envs):
        for key, expected in steps_of(env, 2 + env, 12 + env).items():
            shown = (
                expected | (np.arange(2 + env, 12 + env) == 10) if key == "is_last" else expected
            )
            assert np.array_equal(buffer.steps(slot)[key], shown), key
    batch = Windows(buffer, 1, episodes="whole").sample(500)
    drawn = set(zip(batch["env"][:, 0].tolist(), batch["step"][:, 0].tolist(), strict=True))
    assert drawn == {(e, s) for e in envs for s in (5, 10, 11) if s >= 2 + e and (s < 11 or e >= 3)}


def together(folder, rank):
    buffer = counting(4 * (rank == 0), 10)
    sampler = Windows(buffer, 1, select=Prioritized(alpha=1, beta=1), seed=rank)
    assert not distributed.ready(sampler)
    buffer.extend({"step": range(4, 10), "env": [0] * 6}, env=0)
    assert distributed.ready(sampler)

    # Rank 0 draws each start with p = 1/10. Rank 1 draws one with 15/20, and five with 1/20.
    if rank:
        sampler.selector.update(buffer.steps(keys=["id"])["id"][:1], [15])
    batch = Mix(sampler, Windows(counting(3, 3), 1)).sample(200, 2)
    expected = torch.where(batch["step"][:, 0] == 4, 1 / 15, 1) if rank else torch.full((202,), 0.5)
    expected[200:] = 1
    torch.testing.assert_close(distributed.weights(sampler.selector, batch), expected)

    # A rank that draws nothing from its selector leaves the others' weights as they are.
    uniform = Windows(counting(4, 4), 1, select=Prioritized())
    batch = Mix(uniform, Windows(counting(3, 3), 1)).sample(2 * rank, 4 - 2 * rank)
    assert distributed.weights(uniform.selector, batch).tolist() == [1, 1, 1, 1]

    torch.manual_seed(0)
    drawn = [None, None]
    dist.all_gather_object(drawn, Windows(counting(99, 99), 1).sample(9)["step"].tolist())
    assert drawn[0] != drawn[1]

    assert distributed.read(folder / "episodes", store=folder / "rings").steps()[
        "obs"
    ].unique().tolist() == [
        rank,
        rank + 2,
    ]

    frames = {"obs": Image((16, 16, 3)), "packed": Image((16, 16, 3), max_bytes=30_000)}
    buffer = Buffer({"env": NUMBER, "step": NUMBER, **frames, "is_last": FLAG}, 20, num_envs=2)
    for slot in range(2):
        buffer.extend(steps_of(2 * rank + slot, 0, 11), env=slot)
    buffer.end_episode()
    distributed.save(buffer, folder / "saved")
    for slot in range(2):
        buffer.extend(steps_of(2 * rank + slot, 11, 12 + 2 * rank + slot), env=slot)
    distributed.save(buffer, folder / "saved")
    loaded = distributed.load(folder / "saved")
    assert_holds(loaded, [2 * rank, 2 * rank + 1])
    assert torch.equal(loaded.steps(1, ["id"])["id"], buffer.steps(1, ["id"])["id"])

    def fail(*_):
        raise OSError("disk full")

    buffer.clear()
    write = Folder.write
    Folder.write = fail if rank else write
    with pytest.raises((OSError, RuntimeError), match="disk full"):
        distributed.save(buffer, folder / "saved")
    if rank:
        Folder.write = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError):
        distributed.save(buffer, folder / "saved")


def regrouped(folder, rank):
    assert_holds(distributed.load(folder / "saved"), [[0], [1], [2, 3]][rank])


if __name__ == "__main__":
    job, folder, rank, size = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    meeting = (folder / job).as_uri()
    dist.init_process_group("gloo", meeting, timedelta(seconds=90), size, rank)
    globals()[job](folder, rank)
    os._exit(0)  # a dead rank would make the group's own shutdown fail
