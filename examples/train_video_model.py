"""A video model of PushT: from three frames and the actions after them, predict the fourth.

    pip install ".[zarr,images]"
    python examples/train_video_model.py pusht_cchi_v7_replay.zarr
    torchrun --standalone --nproc-per-node 2 examples/train_video_model.py pusht_cchi_v7_replay.zarr

The data is Diffusion Policy's PushT (Chi et al.), or any dataset with frames and a vector action.
As in LeWorldModel, the frames are 5 steps apart, each with its 5 actions, and a predictor works on
their embeddings. Here a decoder also paints the prediction, so that it can be scored in pixels.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch.distributed as dist
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from tqdm import trange

from gpubuf import Clips, Pixels, distributed

CONTEXT, SKIP = 3, 5  # frames that the model sees, and steps between them
SIDE, CELLS, WIDTH = 96, 12, 48  # a frame's embedding is [WIDTH, CELLS, CELLS]


class VideoModel(nn.Module):
    def __init__(self, channels: int, action_mean: Tensor, action_std: Tensor) -> None:
        super().__init__()
        # DDP gives every rank the first one's buffers, and so one scale for the actions.
        self.action_mean, self.action_std = nn.Buffer(action_mean), nn.Buffer(action_std + 1e-6)
        axis = torch.linspace(-2, 2, CELLS)
        self.places = nn.Buffer(torch.stack(torch.meshgrid(axis, axis, indexing="ij")))
        self.encoder = nn.Sequential(
            nn.Conv2d(channels, 24, 4, 4), nn.SiLU(), nn.Conv2d(24, WIDTH, 2, 2), nn.SiLU()
        )
        self.action_encoder = nn.Conv2d(CONTEXT * SKIP * len(action_mean) + 2, WIDTH, 1)
        self.mixer = nn.Conv2d((CONTEXT + 1) * WIDTH, WIDTH, 1)
        self.predictor = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, WIDTH), nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), nn.SiLU())
            for _ in range(4)
        )
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(WIDTH, 32, 2, 2), nn.SiLU(), nn.ConvTranspose2d(32, channels, 4, 4)
        )

    def forward(self, frames: Tensor, actions: Tensor) -> Tensor:
        """`[B, CONTEXT, C, H, W]` and `[B, CONTEXT, SKIP, A]` to the next frame `[B, C, H, W]`."""
        seen = self.encoder(rearrange(frames, "b t c h w -> (b t) c h w"))
        seen = rearrange(seen, "(b t) c h w -> b (t c) h w", t=CONTEXT)
        # PushT's action is a place to move to. Each cell compares it with its own place, and short
        # waves make a small difference between the two count.
        actions = (actions - self.action_mean) / self.action_std
        actions = repeat(actions, "b t k a -> b (t k a) h w", h=CELLS, w=CELLS)
        places = repeat(self.places, "c h w -> b c h w", b=len(frames))
        pushes = torch.sin(4 * self.action_encoder(torch.cat([actions, places], 1)))
        embedding = self.mixer(torch.cat([seen, pushes], 1))
        for layer in self.predictor:
            embedding = embedding + layer(embedding)
        return frames[:, -1] + self.decoder(embedding)


def train(model: nn.Module, clips: Clips, key: str, updates: int, batch_size: int) -> None:
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, updates, pct_start=0.1)
    for _ in trange(updates, desc="training", disable=distributed.shard()[0] > 0):
        batch = clips.sample(batch_size)
        loss = mse_loss(model(batch[key][:, :-1], batch["action"]), batch[key][:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def validate(model: nn.Module, clips: Clips, key: str) -> str:
    """Score every held-out clip of every rank once."""
    sums = torch.zeros(3, device=clips.buffer.device)
    for batch in clips.epoch(128, shuffle=False):
        seen, truth = batch[key][:, :-1], batch[key][:, -1]
        errors = [mse_loss(guess, truth) for guess in (model(seen, batch["action"]), seen[:, -1])]
        sums += len(truth) * sums.new_tensor([1, *errors])
    if dist.is_initialized():
        dist.all_reduce(sums)
    count, ours, repeating = sums.tolist()
    return (
        f"squared error on {count:,.0f} held-out clips\n"
        f"  model: {ours / count:.5f}\n  repeating the last frame: {repeating / count:.5f}"
    )


@torch.no_grad()
def write_picture(model: nn.Module, clips: Clips, key: str, path: Path) -> None:
    """A row for each clip: the frames seen, the prediction, and the true frame."""
    batch = clips.sample(6)
    seen, truth = batch[key][:, :-1], batch[key][:, -1:]
    tiles = torch.cat([seen, model(seen, batch["action"])[:, None], truth], 1)
    sheet = rearrange((tiles.clamp(-1, 1) + 1) * 127.5, "b t c h w -> (b h) (t w) c")
    PIL.Image.fromarray(sheet.round().byte().squeeze(-1).cpu().numpy()).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--key", default="img", help="the field that holds the frames")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=32, help="clips for each rank")
    parser.add_argument("--picture", type=Path, default=Path("video_model.png"))
    args = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, _ = distributed.shard()
    torch.manual_seed(0)

    key = args.key
    data = distributed.read(args.data, keys=[key], size=(SIDE, SIDE))
    episodes = data.episodes()["id"]
    print(f"rank {rank} read {len(episodes)} episodes, {len(data):,} steps\n", end="", flush=True)
    held_out = torch.arange(len(episodes)) % 10 == 0
    offsets = {
        key: SKIP * np.arange(CONTEXT + 1),
        "action": np.arange(CONTEXT * SKIP).reshape(CONTEXT, SKIP),
    }

    def clips(subset: Tensor, shift: int) -> Clips:
        # One shift for the whole clip: a shift for each frame would look like motion.
        pixels = Pixels(range=(-1, 1), shift=shift, draw="row")
        return Clips(data, offsets, pad=None, keys=offsets, pixels=pixels, subset=subset)

    training, validation = clips(episodes[~held_out], shift=2), clips(episodes[held_out], shift=0)
    action_stats = data.stats("action", subset=episodes[~held_out])
    model = VideoModel(data.fields[key].planar_shape[0], *action_stats).to(data.device)
    train(model, training, key, args.updates, args.batch)
    scores = validate(model, validation, key)
    if rank == 0:
        write_picture(model, validation, key, args.picture)
        print(f"{scores}\nwrote {args.picture}: {CONTEXT} frames, the prediction and the truth")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
