"""The video model's example, on a square that moves to wherever its action says."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from dataset_truth import Rollout
from dataset_writers import write_zarr

EXAMPLE = str(Path(__file__).parents[2] / "examples/train_video_model.py")
LENGTHS = (20, 23, 30, 30, 30, 30)  # an episode of n steps has n - 15 clips


@pytest.fixture
def options(tmp_path):
    rng, episodes = np.random.default_rng(0), []
    for steps in LENGTHS:
        places = rng.integers(0, 20, (steps + 1, 2))
        frames = np.zeros((steps + 1, 24, 24, 3), np.uint8)
        for frame, (top, left) in zip(frames, places, strict=True):
            frame[top : top + 4, left : left + 4] = 255
        episodes.append(Rollout(frames, np.float32(places[1:]), np.zeros(steps), False))
    path = write_zarr(tmp_path, episodes)
    return [str(path), "--key", "obs", "--batch", "4", "--picture", str(tmp_path / "out.png")]


def test_it_beats_repeating_the_last_frame(options, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *options, "--updates", "120"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    output = capsys.readouterr().out
    model, repeating = map(float, re.findall(r": (\d\.\d+)", output))
    assert "on 5 held-out clips" in output
    assert 0 < model < 0.9 * repeating
    assert PIL.Image.open(tmp_path / "out.png").size == (5 * 96, 6 * 96)


def test_under_torchrun_each_rank_reads_its_shard(options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", EXAMPLE, *options, "--updates", "3"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "rank 0 read 3 episodes, 80 steps" in done.stdout
    assert "rank 1 read 3 episodes, 83 steps" in done.stdout
    assert re.findall(r"on (\d+) held-out", done.stdout) == ["13"]  # of both ranks, and said once
