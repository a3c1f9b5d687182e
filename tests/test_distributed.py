"""Real processes on gloo over loopback."""

import inspect
import os
import signal
import subprocess
import sys

import numpy as np

import ranks
from builders import assert_same, counting
from gpubuf import Buffer, Windows, distributed, read


def launch(job, folder, size):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [
        [sys.executable, ranks.__file__, job, folder, str(r), str(size)] for r in range(size)
    ]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        return [process.wait(120) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_ranks_agree_and_a_checkpoint_outlives_a_killed_one(tmp_path):
    (tmp_path / "episodes").mkdir()
    for number in range(4):
        zeros = np.zeros((3, 1), np.float32)
        arrays = {
            "observation": zeros + number,
            "action": zeros,
            "reward": zeros,
            "discount": zeros + 1,
        }
        np.savez(tmp_path / f"episodes/episode_{number}_2.npz", **arrays)
    assert launch("together", tmp_path, 2) == [0, -signal.SIGKILL]
    assert launch("regrouped", tmp_path, 3) == [0, 0, 0]
    ranks.assert_holds(joined := Buffer.load(tmp_path / "saved"), [0, 1, 2, 3])
    assert_same(read(tmp_path / "saved").steps(), read(joined).steps())


def test_without_a_process_group_the_world_is_one(tmp_path):
    buffer = counting(3, 5)
    assert distributed.ready(Windows(buffer, 3)) and not distributed.ready(Windows(buffer, 4))
    distributed.save(buffer, tmp_path)
    assert len(distributed.load(tmp_path)) == 3


def test_reading_a_share_takes_every_option_of_read():
    ours, theirs = ({*inspect.signature(f).parameters} for f in (distributed.read, read))
    assert ours - {"path", "group"} == theirs - {"source", "shard"}
