"""LeRobot's dataset, on video that its writer encodes by default: AV1, a key frame in every two."""

import itertools
from collections.abc import Iterable

import torch
from einops import rearrange
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.nn.functional import avg_pool2d
from torch.utils.data import Subset

from bench.loaders.base import SKIP, SPAN, Batch, Contender, Episode

NAME, CAMERA, FPS = "local/benchmark", "observation.images.camera", 30


class Video(Contender):
    packages = ("lerobot", "torch", "torchcodec")

    def write(self, episodes: Iterable[Episode]) -> None:
        first = next(episodes := iter(episodes))
        axes = ["height", "width", "channels"]
        features = {
            CAMERA: {"dtype": "video", "shape": first.frames.shape[1:], "names": axes},
            "action": {"dtype": "float32", "shape": first.actions.shape[1:], "names": None},
        }
        # Without a limit on its queue, the encoder drops no frame when it falls behind.
        dataset = LeRobotDataset.create(
            NAME, FPS, features, self.path, streaming_encoding=True, encoder_queue_maxsize=0
        )
        for episode in itertools.chain([first], episodes):
            for frame, action in zip(*episode, strict=True):
                dataset.add_frame({CAMERA: frame, "action": action, "task": "benchmark"})
            dataset.save_episode()
        dataset.finalize()

    def shrink(self, frames: torch.Tensor) -> torch.Tensor:
        factor = frames.shape[-2] // self.size[0]
        return avg_pool2d(frames, factor) if factor > 1 else frames

    def open(self) -> None:
        seconds = [step / FPS for step in range(SPAN)]
        rows = LeRobotDataset(
            NAME,
            self.path,
            delta_timestamps={CAMERA: seconds[::SKIP], "action": seconds},
            image_transforms=self.shrink,
            video_backend="torchcodec",
        )
        episodes = rows.meta.episodes
        spans = zip(episodes["dataset_from_index"], episodes["dataset_to_index"], strict=True)
        unpadded = [row for start, stop in spans for row in range(start, stop - SPAN + 1)]
        self.dataset = Subset(rows, unpadded)

    def finish(self, collated: dict[str, torch.Tensor]) -> Batch:
        actions = rearrange(collated["action"], "b (t k) a -> b t (k a)", k=SKIP)
        return Batch(collated[CAMERA], actions)
