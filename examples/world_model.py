"""A small STORM-style world model for train_world_model.py.

Each 64x64 frame becomes a few categorical variables. A causal transformer reads those and the
actions, and predicts the next frame's variables, the reward and the termination.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from einops.layers.torch import Rearrange
from torch import Tensor, nn

VARIABLES, CLASSES, WIDTH = 16, 16, 128
LATENT = VARIABLES * CLASSES


def log_probabilities(logits: Tensor) -> Tensor:
    """[..., LATENT] to [..., VARIABLES, CLASSES]. A 1% uniform share keeps the KL bounded."""
    return (0.99 * logits.unflatten(-1, (VARIABLES, CLASSES)).softmax(-1) + 0.01 / CLASSES).log()


def sample(log_p: Tensor) -> Tensor:
    """One-hot draws [..., LATENT], through which gradients reach the probabilities."""
    p = log_p.exp()
    drawn = (p.detach().cumsum(-1)[..., :-1] < torch.rand_like(p[..., :1])).sum(-1)
    return (F.one_hot(drawn, CLASSES) + p - p.detach()).flatten(-2)


def mode(log_p: Tensor) -> Tensor:
    return F.one_hot(log_p.argmax(-1), CLASSES).flatten(-2).float()


def divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The mean KL, of which the first nat is free."""
    return (log_p.exp() * (log_p - log_q)).sum((-2, -1)).mean().clamp(min=1)


class WorldModel(nn.Module):
    """Frames are float [B, T, 3, 64, 64] in [0, 1], and actions int64 [B, T].

    Args:
        frames: typical frames [N, 3, 64, 64]. The networks model only what differs from their
            median, in units of each pixel's spread, so that a small ball outweighs a large score.
    """

    def __init__(self, actions: int, length: int, frames: Tensor) -> None:
        super().__init__()
        self.background = nn.Buffer(frames.median(0).values)
        variance = (frames - self.background).square().mean((0, 1))
        self.spread = nn.Buffer((variance + variance.mean() + 1e-6).sqrt())
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 4 * 4, LATENT)),
        )
        self.decoder = nn.Sequential(
            *(nn.Linear(LATENT, 32 * 4 * 4), nn.BatchNorm1d(32 * 4 * 4), nn.ReLU()),
            Rearrange("n (h w c) -> n c h w", h=4, w=4),
            *(nn.ConvTranspose2d(32, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            nn.ConvTranspose2d(16, 3, 4, 4),
        )
        for parameter in self.decoder[-1].parameters():
            nn.init.zeros_(parameter)  # start by drawing the background alone
        self.latent_in = nn.Linear(LATENT, WIDTH)
        self.action_in = nn.Embedding(actions, WIDTH)
        self.position = nn.Parameter(0.2 * torch.randn(length, WIDTH))
        nn.init.normal_(self.action_in.weight, std=0.1)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.transformer = nn.TransformerEncoder(
            layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False
        )
        self.prior_head = nn.Linear(WIDTH, LATENT)
        self.reward_head = nn.Linear(WIDTH, 1)
        self.termination_head = nn.Linear(WIDTH, 1)

    def foreground(self, frames: Tensor) -> Tensor:
        return (frames - self.background).div_(self.spread)

    def encode(self, foreground: Tensor) -> Tensor:
        """Foregrounds to log-probabilities [B, T, VARIABLES, CLASSES]."""
        logits = self.encoder(foreground.flatten(0, 1))
        return log_probabilities(logits.unflatten(0, foreground.shape[:2]))

    def decode(self, latents: Tensor) -> Tensor:
        """Latents [B, T, LATENT] to foregrounds."""
        foreground = self.decoder(latents.flatten(0, 1))
        return rearrange(foreground, "(b t) c h w -> b t c h w", b=len(latents))

    def dynamics(self, latents: Tensor, actions: Tensor) -> Tensor:
        """[B, T, WIDTH]: position t has seen steps 0 to t, and describes what action t leads to."""
        steps = latents.shape[1]
        tokens = self.latent_in(latents) + self.action_in(actions) + self.position[:steps]
        mask = nn.Transformer.generate_square_subsequent_mask(steps, tokens.device)
        return self.transformer(tokens, mask, is_causal=True)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """The terms of the loss. They come from `forward` so that DDP sees them."""
        foreground = self.foreground(batch["obs"])
        posterior = self.encode(foreground)
        latents = sample(posterior)
        hidden = self.dynamics(latents, batch["action"])
        prior, posterior = log_probabilities(self.prior_head(hidden[:, :-1])), posterior[:, 1:]
        ending = self.termination_head(hidden)[..., 0]
        return {
            # Heavy beside the KL terms, so that a small object is worth its bits in the latent.
            "frame": 400 * F.mse_loss(self.decode(latents), foreground),
            "reward": F.mse_loss(self.reward_head(hidden)[..., 0], batch["reward"]),
            "end": F.binary_cross_entropy_with_logits(ending, batch["terminated"].float()),
            "dynamics": 0.5 * divergence(posterior.detach(), prior),
            "latent": 0.1 * divergence(posterior, prior.detach()),
        }

    @torch.no_grad()
    def imagine(self, context: Tensor, actions: Tensor) -> Tensor:
        """From K frames and T actions, frames K to T - 1. Each is built on the last prediction."""
        latents = mode(self.encode(self.foreground(context)))
        for step in range(context.shape[1], actions.shape[1]):
            hidden = self.dynamics(latents, actions[:, :step])[:, -1:]
            latents = torch.cat([latents, mode(log_probabilities(self.prior_head(hidden)))], 1)
        foreground = self.decode(latents[:, context.shape[1] :])
        return (foreground * self.spread + self.background).clamp(0, 1)
