"""The set of steps at which a sampler's rows may start."""

from functools import cached_property
from typing import Any, NoReturn

import torch

from gpubuf._store import signals
from gpubuf._store.device import Array, Launch
from gpubuf._store.episodes import episodes_of
from gpubuf._store.inputs import require_all
from gpubuf._store.ledger import Ledger, mapped, spans
from gpubuf._store.storage import Storage
from gpubuf.errors import NotReady
from gpubuf_kernels.dtypes import to_numpy
from gpubuf_kernels.ledger.queue import Locate, Queue, Rule

UNKNOWN = -1
UNKNOWN_GAIN = 2048  # steps that a catch-up is sized for when graphs hide how many there are


class Follower:
    """Runs a kernel that catches up with the ledger, whenever the ledger may have changed.

    If the kernel reads what a `leader` has caught up on, it is never newer than that one.
    """

    def __init__(self, ledger: Ledger, struct: Any, leader: "Follower | None" = None) -> None:
        self._ledger, self._struct, self._leader = ledger, struct, leader
        self.forget()

    @cached_property
    def _launch(self) -> Launch:
        return self._ledger.device.prepare(self._struct)

    def forget(self) -> None:
        self._seen, self._gained = UNKNOWN, 0

    def catch_up(self) -> None:
        ledger, gained = self._ledger, self._ledger.gained
        if ledger.device.capturing:  # it runs at each replay, and not now
            self._launch(min(UNKNOWN_GAIN, ledger.ring))
            return
        now = self._leader._seen if self._leader else ledger.changes if ledger.settled else UNKNOWN
        if now != self._seen or now == UNKNOWN:
            self._launch(min(gained - self._gained + UNKNOWN_GAIN * ledger.graphed, ledger.ring))
            self._seen, self._gained = now, gained


class Starts:
    """Each env's valid starts, numbered in order by tickets.

    Starts become valid, and are overwritten, in time order, so they form a queue. It catches up
    with the buffer on `refresh`, at a cost that follows the number of new steps. Ids that pass
    through here are public ones, and the caller holds the lock.

    Args:
        window: steps in one row of a batch.
        needs: what a start takes, for error messages.
        subset: ascending, the first ids of the only episodes that count.
    """

    def __init__(
        self,
        storage: Storage,
        rule: Rule,
        window: int = 1,
        needs: str = "",
        subset: torch.Tensor | None = None,
    ) -> None:
        self.storage, self.ledger, self.device = storage, storage.ledger, storage.device
        self.rule, self.window, self.needs, self.subset = rule, window, needs, subset
        ledger, state = self.ledger, self.device.state
        self.queue = Queue(ledger.cursors, rule, state(ledger.envs))
        self.follower: Follower | None = None
        if rule != Rule(rule.length, crosses=True):
            self.queue = self.queue._replace(
                subset=subset,
                subset_size=0 if subset is None else len(subset),
                decided=state(ledger.envs),
                begin=self.device.constant(ledger.numbers),
                end=self.device.constant(ledger.numbers),
                ids=state(ledger.capacity),
                tickets=state(ledger.capacity),
                mass=state(ledger.capacity, torch.float64) if rule.rate else None,
            )
            self.follower = Follower(ledger, self.queue)
        storage.named_episodes |= subset is not None
        if rule.acts:
            storage.shaping.add("truncated")

    def variant(self, **changes: Any) -> "Starts":
        """The starts of a rule that differs from this one."""
        rule = self.rule._replace(**changes)
        return Starts(self.storage, rule, self.window, self.needs, self.subset)

    def refresh(self) -> None:
        if self.follower is not None:
            self.follower.catch_up()

    def renumber(self, begin: torch.Tensor) -> None:
        """Rebuild the queue with tickets that count from `begin`, as a saved one's did."""
        queue = self.queue
        if self.follower is not None:
            assert queue.end is not None and queue.decided is not None
            with signals.deferred():
                self.follower.forget()
                queue.end.copy_(begin)
                queue.decided.zero_()
                if queue.mass is not None:
                    queue.mass.zero_()
                self.refresh()

    def ranges(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each env's tickets `[begin, end)`."""
        if self.queue.begin is not None and self.queue.end is not None:
            return self.queue.begin, self.queue.end
        ledger = self.ledger
        end = ledger.head - (self.rule.length - 1) * ledger.envs
        return ledger.oldest, end.clamp_min(ledger.oldest)

    def any(self) -> bool:
        """Waits for a device."""
        queue, ledger = self.queue, self.ledger
        if queue.begin is None or queue.end is None:
            return bool(ledger.lengths().max() >= self.rule.length)
        return bool((to_numpy(queue.begin) < to_numpy(queue.end)).any())

    def steps_at(self, tickets: torch.Tensor) -> torch.Tensor:
        """The ledger's own ids for these tickets."""
        return tickets if self.queue.ids is None else self.queue.ids[tickets % self.ledger.capacity]

    def all_tickets(self) -> torch.Tensor:
        """By env and then by age. Waits for a device."""
        begin, end = self.ranges()
        return spans(begin, (end - begin) // self.ledger.envs, self.ledger.envs)

    def all(self) -> torch.Tensor:
        return self.ledger.public(self.steps_at(self.all_tickets()))

    @cached_property
    def _locate(self) -> Launch:
        return self.device.prepare(Locate(self.queue))

    def tickets(self, ids: Array) -> torch.Tensor:
        """-1 for those that are not valid starts."""
        return mapped(self.device, self._locate, ids)

    def require(self, ids: Array, message: str) -> None:
        """Raise unless all are valid starts. Waits for a device."""
        require_all(to_numpy(self.tickets(ids)) >= 0, message)

    def refuse_empty(self) -> NoReturn:
        held = f"the fullest env holds {self.ledger.lengths().max()} steps"
        if not self.rule.crosses and len(lengths := episodes_of(self.storage).lengths):
            held += f", and the longest episode {int(lengths.max())}"
        raise NotReady(
            f"nothing to draw yet: a start needs {self.needs}, and {held}. Check ready() before "
            "sample()."
        )


class Remaining:
    """Starts that are handed out once each, in order, if they are still valid by then."""

    def __init__(self, starts: Starts, ids: torch.Tensor, checked: bool = True) -> None:
        self._starts, self._ids, self._taken = starts, ids, 0
        self._valid_at = starts.ledger.changes if checked else -1

    def rest(self) -> torch.Tensor:
        return self._ids[self._taken :]

    def take(self, count: int) -> torch.Tensor:
        """The next `count`, or all that are left. Waits for a device if the buffer has changed."""
        ledger, reach = self._starts.ledger, count
        front = self._ids[self._taken : self._taken + count]
        if ledger.changes == self._valid_at and ledger.settled:
            self._taken += count
            return front
        while True:
            valid = (self._starts.tickets(front) >= 0).nonzero()[:count, 0]
            if len(valid) == count or len(front) < reach:
                self._taken += int(valid[-1]) + 1 if len(valid) == count else len(front)
                return front[valid]
            reach *= 4  # many may have been overwritten
            front = self._ids[self._taken : self._taken + reach]
