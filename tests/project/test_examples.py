"""The examples, run as users run them, on budgets just large enough to show learning."""

import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpubuf import Buffer

EXAMPLES = Path(__file__).parents[2] / "examples"
ENV = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
SMALL_BATCH = ["--batch", 3, "--demo-batch", 1, "--envs", 2, "--capacity", 4000]


def command(script, *options, launcher=()):
    return [sys.executable, *launcher, str(EXAMPLES / script), *map(str, options)]


def run(folder, *args, **options):
    done = subprocess.run(
        command(*args, **options), cwd=folder, env=ENV, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def number(output, pattern):
    """The number at the # of a pattern that must occur exactly once."""
    (found,) = re.findall(pattern.replace("#", r"([\d.,]+)"), output)
    return float(found.replace(",", ""))


def train_world_model(folder, *options, launcher=()):
    pytest.importorskip("gymnasium")
    image = pytest.importorskip("PIL.Image")
    output = run(folder, "train_world_model.py", *SMALL_BATCH, *options, launcher=launcher)
    assert number(output, "# at last") < number(output, "# at first")
    assert 0 < number(output, "#% of it in the buffer") < 100
    with image.open(folder / "prediction.png") as picture:
        assert picture.width > picture.height > 8 * 64
        assert len(picture.getcolors(1 << 24)) > 10
    return output


def test_world_model_learns(tmp_path):
    output = train_world_model(tmp_path, "--updates", 150)
    assert number(output, "# at last") < 0.5 * number(output, "# at first")
    # Too few updates to learn the dynamics, so an exact prediction must have seen the truth.
    assert number(output, "model: #") > 0.1 * number(output, "repeating the last frame: #") > 0


def test_world_model_under_torchrun_reports_once(tmp_path):
    train_world_model(tmp_path, "--updates", 40, launcher=[*TORCHRUN, "--nproc-per-node=2"])


def test_world_model_on_atari_with_a_storm_pickle(tmp_path):
    ale = pytest.importorskip("ale_py")
    env = ale.AtariVectorEnv("pong", 1, img_height=64, img_width=64, grayscale=False, stack_num=1)
    env.reset(seed=0)
    rows = []
    for action in np.random.default_rng(0).integers(6, size=(60, 1)):
        after, reward, done, _, _ = env.step(action)
        rows.append((after[0, 0].copy(), action[0], reward[0], done[0]))
    columns = map(np.array, zip(*rows, strict=True))
    demonstrations = dict(zip(("obs", "action", "reward", "done"), columns, strict=True))
    (tmp_path / "Pong.pkl").write_bytes(pickle.dumps(demonstrations))
    options = "--updates", 100, "--game", "pong", "--demonstrations", "Pong.pkl"
    assert number(train_world_model(tmp_path, *options), "# demonstrated") == 60


def checkpoint(folder):
    buffer = Buffer.load(folder, device="cpu")
    return buffer.extra, [buffer.steps(env) for env in range(buffer.num_envs)]


def test_dreamer_learns_and_resumes_exactly_after_a_kill(tmp_path):
    script = "train_dreamer.py", "--updates", 300, "--save-every", 20
    whole = run(tmp_path, *script, "--run", "whole")
    assert number(whole, "update 300, loss #") < 0.5 * number(whole, "update 20, loss #")
    assert number(whole, "stored latent: #") < 0.7 * number(whole, "zero latent: #")

    killed = command(*script, "--run", "killed")
    with subprocess.Popen(killed, cwd=tmp_path, env=ENV, stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            if line.startswith(b"saved update 60,"):
                process.kill()
    assert process.returncode == -signal.SIGKILL
    state, _ = checkpoint(tmp_path / "killed")
    assert 60 <= state["update"] < 300

    resumed = run(tmp_path, *script, "--run", "killed")
    assert number(resumed, "resumed at update #,") == state["update"]
    assert whole.endswith(resumed.split("\n", 1)[1])
    (ours, our_steps), (theirs, their_steps) = (
        checkpoint(tmp_path / n) for n in ("killed", "whole")
    )
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    torch.testing.assert_close(our_steps, their_steps, rtol=0, atol=0)


def test_goals_are_reached_only_with_hindsight(tmp_path):
    output = run(tmp_path, "reach_goals.py", "--rounds", 30)
    assert number(output, "with hindsight: #%") > 20
    assert number(output, "without hindsight: #%") < 3
