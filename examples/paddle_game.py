"""A small pixel game for train_world_model.py, and a script that plays it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

CELL = 4  # pixels; everything moves by one cell a step
BOARD, BALL, PADDLE = 16, 2, 4  # widths, in cells
FLOOR = BOARD - 1 - BALL  # the ball's row when it meets the paddle
LEFT, STAY, RIGHT = range(3)


class PaddleGame(gymnasium.Env):
    """Keep a bouncing ball in play. A hit earns 1, and a miss ends the episode."""

    observation_space = spaces.Box(0, 255, (BOARD * CELL, BOARD * CELL, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.x, self.y = self.np_random.integers(BOARD - BALL + 1), 0
        self.dx, self.dy = self.np_random.choice([-1, 1]), 1
        self.paddle = self.np_random.integers(BOARD - PADDLE + 1)
        return self.frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action - STAY, 0), BOARD - PADDLE)
        if not 0 <= self.x + self.dx <= BOARD - BALL:
            self.dx = -self.dx
        if not 0 <= self.y + self.dy <= FLOOR:
            self.dy = -self.dy
        self.x, self.y = self.x + self.dx, self.y + self.dy
        hit = self.y == FLOOR and -BALL < self.x - self.paddle < PADDLE
        return self.frame(), float(hit), bool(self.y == FLOOR and not hit), False, {}

    def frame(self) -> np.ndarray:
        cells = np.full((BOARD, BOARD, 3), (20, 24, 48), np.uint8)
        cells[self.y : self.y + BALL, self.x : self.x + BALL] = 255, 200, 60
        cells[-1, self.paddle : self.paddle + PADDLE] = 90, 220, 255
        return cells.repeat(CELL, 0).repeat(CELL, 1)

    def expert_action(self) -> int:
        """Keep the paddle under where the ball will be next."""
        return STAY + int(np.sign(self.x + self.dx - self.paddle - (PADDLE - BALL) // 2))
