"""The samplers whose states the first release saved in checkpoint/fixtures/states-v1.pt."""

from gpubuf import (
    ByEpisode,
    Hindsight,
    Mix,
    OnlineFirst,
    Prioritized,
    Recent,
    Shuffled,
    Transitions,
    Windows,
)

KEYS = ["achieved_goal", "desired_goal", "reward"]


class Pair(Mix):
    def sample(self, rows):
        return super().sample(rows - 5, 5)


SAMPLERS = {
    "plain": lambda b: Windows(b, 3, keys=KEYS),
    "prioritized windows": lambda b: Windows(b, 3, keys=KEYS, select=Prioritized()),
    "prioritized": lambda b: Transitions(b, gamma=0.9, n_step=2, keys=KEYS, select=Prioritized()),
    "recent": lambda b: Windows(b, 2, episodes="pad", keys=KEYS, select=Recent(4)),
    "online first": lambda b: Windows(b, 2, keys=KEYS, select=OnlineFirst()),
    "shuffled": lambda b: Windows(b, 2, episodes="within", keys=KEYS, select=Shuffled()),
    "by episode": lambda b: Transitions(b, gamma=0.9, lookahead=3, keys=KEYS, select=ByEpisode()),
    "hindsight": lambda b: Hindsight(
        b, lambda a, d: (a - d).sum(1), gamma=0.9, lookahead=2, keys=KEYS
    ),
    "mix": lambda b: Pair(
        Windows(b, 2, keys=KEYS), Windows(b, 2, keys=KEYS, stride=2), interleave=True
    ),
}
