"""Train a STORM-style world model from several envs, with demonstrations mixed in.

    python examples/train_world_model.py
    python examples/train_world_model.py --game pong --demonstrations Pong.pkl
    torchrun --standalone --nproc-per-node 2 examples/train_world_model.py

It needs Gymnasium and Pillow, and ale-py for Atari. The default game is built in, and a script
plays its demonstrations. The envs act at random: only the model is learned, not a policy. The
picture shows fresh play in pairs of rows, the truth above the prediction. The model gets the frames
left of the gap, and from then on only the actions.
"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from paddle_game import PaddleGame
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from world_model import WorldModel

import gpubuf
import gpubuf.distributed
from gpubuf import Buffer, Mix, Windows
from gpubuf.gym import Recorder, fields_for

LENGTH, CONTEXT = 12, 4  # steps in a window, and how many of them a prediction is shown
WARMUP = 1000  # steps of each env before the first update: about one game of Pong


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--game", help="an Atari game, such as pong (default: the built-in game)")
    parser.add_argument("--demonstrations", type=Path, help="a STORM pickle of that game")
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--envs", type=int, default=4, help="on each rank")
    parser.add_argument("--capacity", type=int, default=20_000, help="steps on each rank")
    parser.add_argument("--batch", type=int, default=12, help="windows from the envs")
    parser.add_argument("--demo-batch", type=int, default=4, help="windows from demonstrations")
    parser.add_argument("--picture", type=Path, default=Path("prediction.png"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.game and not args.demonstrations:
        parser.error("--game needs --demonstrations")
    if args.updates < 1:
        parser.error("--updates must be at least 1")
    return args


class Stopwatch:
    """Seconds by section. It waits for CUDA, or queued work would count towards a later section."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: Counter[str] = Counter()

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextmanager
    def __call__(self, section: str) -> Iterator[None]:
        start = self.now()
        yield
        self.seconds[section] += self.now() - start


class TimedEnvs(VectorWrapper):
    """Times the simulator alone, so that the rest of a recorded step is the buffer's."""

    def __init__(self, envs: VectorEnv, watch: Stopwatch) -> None:
        super().__init__(envs)
        self.watch = watch

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        with self.watch("envs"):
            return self.env.step(actions)


def make_envs(game: str | None, count: int) -> VectorEnv:
    if game is None:
        return SyncVectorEnv([lambda: TimeLimit(PaddleGame(), 100)] * count)
    from ale_py import AtariVectorEnv

    return AtariVectorEnv(game, count, img_height=64, img_width=64, grayscale=False, stack_num=1)


def at_random(envs: VectorEnv) -> np.ndarray:
    return envs.action_space.sample()


def scripted(envs: Any) -> np.ndarray:
    return np.array(envs.unwrapped.call("expert_action"))


def record(
    envs: VectorEnv,
    policy: Callable[[VectorEnv], np.ndarray],
    steps: int,
    capacity: int,
    seed: int,
) -> Recorder:
    """Play some steps into a new buffer. Later steps of the returned envs go there too."""
    envs = Recorder(envs, Buffer(fields_for(envs), capacity, num_envs=envs.num_envs))
    envs.reset(seed=seed)
    envs.action_space.seed(seed)
    for _ in range(steps):
        envs.step(policy(envs))
    return envs


def windows(buffer: Buffer) -> Windows:
    """Frames arrive as float [B, LENGTH, 3, 64, 64]. No window asks the model to guess a reset."""
    return Windows(buffer, LENGTH, episodes="within")


def train(args: argparse.Namespace, device: torch.device) -> WorldModel:
    rank, ranks = gpubuf.distributed.shard()
    seed = (args.seed * ranks + rank + 1) * 1000  # env i takes seed + i, so keep them apart
    watch = Stopwatch(device)
    envs = TimedEnvs(make_envs(args.game, args.envs), watch)
    envs = record(envs, at_random, WARMUP, args.capacity, seed)
    if args.demonstrations:
        # Every rank reads all of it: a STORM file can hold fewer episodes than there are ranks.
        demonstrations = gpubuf.read(args.demonstrations, like=envs.buffer)
    else:
        demonstrations = record(make_envs(None, 8), scripted, 250, 2000, seed + 500).buffer
    mix = Mix(windows(envs.buffer), windows(demonstrations))
    while not gpubuf.distributed.ready(mix):  # all ranks start together, or DDP would hang
        mix.samplers[1].sample(1)  # this raises if it is the demonstrations that are too short
        envs.step(at_random(envs))
    if rank == 0:
        print(f"{len(envs.buffer):,} steps and {len(demonstrations):,} demonstrated, on {device}")

    frames = mix.sample(384, 128)["obs"][:, -1]
    model = WorldModel(int(envs.single_action_space.n), LENGTH, frames).to(device)
    learner = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / 20, 1, 2 * (1 - n / args.updates))
    )

    batch, losses, seconds = None, [], watch.seconds
    seconds.clear()
    progress = tqdm(range(args.updates), unit="update", disable=rank > 0 or None)
    for _ in progress:
        with watch("step"):
            actions = at_random(envs)
            with watch("play"):
                envs.step(actions)
            with watch("sample"):
                batch = mix.sample(args.batch, args.demo_batch, out=batch)
            loss = sum(learner(batch).values())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 100)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        adding = seconds["play"] - seconds["envs"]
        share = (adding + seconds["sample"]) / seconds["step"]
        progress.set_postfix(loss=f"{losses[-1]:.2f}", buffer=f"{share:.1%}", refresh=False)
    envs.close()

    if rank == 0:
        tenth, ms = max(1, args.updates // 10), 1000 / args.updates
        first, last = np.mean(losses[:tenth]), np.mean(losses[-tenth:])
        print(f"loss: {first:.2f} at first, {last:.2f} at last")
        print(
            f"a step takes {seconds['step'] * ms:.1f} ms, {share:.1%} of it in the buffer "
            f"(add {adding * ms:.2f} ms, sample {seconds['sample'] * ms:.2f} ms)"
        )
    return model


def evaluate(model: WorldModel, args: argparse.Namespace) -> None:
    """Predict fresh episodes, from a seed that no rank has played."""
    envs = record(make_envs(args.game, 4), at_random, 300, 1200, seed=0)
    envs.close()
    batch = windows(envs.buffer).sample(64)
    context, future = batch["obs"][:, :CONTEXT], batch["obs"][:, CONTEXT:]
    predicted = model.eval().imagine(context, batch["action"])
    # Drawing nothing beats drawing an object in the wrong place, so both baselines matter.
    guesses = {
        "model": predicted,
        "repeating the last frame": context[:, -1:],
        "background alone": model.background,
    }
    print(f"squared error of a frame, over {LENGTH - CONTEXT} open-loop steps:")
    for name, guess in guesses.items():
        print(f"  {name}: {(guess - future).square().sum((2, 3, 4)).mean():.2f}")
    draw(batch["obs"][:4], torch.cat([context, predicted], 1)[:4], args.picture)
    print(f"wrote {args.picture}")


def draw(true: Tensor, predicted: Tensor, path: Path) -> None:
    """Save frames [B, T, 3, H, W] as B pairs of rows, with a gap after the context."""
    frames = F.pad(torch.stack([true, predicted], 1), (1, 1, 1, 1), value=1)
    pairs = F.pad(rearrange(frames, "b pair t c h w -> b c (pair h) (t w)"), (0, 0, 3, 3), value=1)
    pixels = (rearrange(pairs, "b c h w -> (b h) w c") * 255).round().byte().cpu().numpy()
    pixels = np.insert(pixels, [CONTEXT * frames.shape[-1]] * 8, 255, axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(path)


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)  # where buffers go by default
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = gpubuf.distributed.shard()[0]
    torch.manual_seed(args.seed + rank)
    model = train(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank == 0:
        evaluate(model, args)


if __name__ == "__main__":
    main()
