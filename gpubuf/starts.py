"""The set of steps at which a sampler's rows may start."""

import numpy as np
import torch

from gpubuf.buffer import Buffer
from gpubuf.ledger import ids_between
from gpubuf_kernels.arrays import Array, to_numpy
from gpubuf_kernels.types import Queue, Rule, Stream


class Starts:
    """Each env's valid starts, numbered in order by tickets: `[begin, end)` in steps of E.

    Starts become valid, and are overwritten, in time order, so they form a queue. It catches up
    with the buffer on `refresh`, at a cost that follows the number of new steps. Plain windows need
    no queue: their starts are a range of ids, which serve as their own tickets.

    Callers hold the backend's guard.
    """

    def __init__(self, buffer: Buffer, rule: Rule, window: int = 1) -> None:
        self.buffer = buffer
        self.backend = backend = buffer.backend
        self.ledger = ledger = buffer.ledger
        self.rule = rule
        self.window = window  # steps in one row of a batch
        self.queue: Queue | None = None
        self._version = -1
        self._terminated = buffer.storage.columns["terminated"].source if rule.ends else None
        if rule == Rule(rule.length, crosses=True):
            self.begin, self.end = ledger.oldest, backend.state(ledger.envs)
        else:
            mass = backend.state(ledger.capacity, torch.float64) if rule.rate else None
            cursors = (backend.state(ledger.envs) for _ in range(3))
            rings = (backend.state(ledger.capacity) for _ in range(2))
            self.queue = Queue(*cursors, *rings, mass)  # type: ignore[call-arg]
            self.begin, self.end = self.queue.begin, self.queue.end
            self.end[:] = backend.xp.arange(ledger.envs)

    def variant(self, **changes: float) -> "Starts":
        """The starts of a rule that differs from this one."""
        return Starts(self.buffer, self.rule._replace(**changes), self.window)  # type: ignore[arg-type]

    def refresh(self) -> None:
        ledger, backend = self.ledger, self.backend
        if self._version == ledger.version and not backend.graphed:
            return
        if self.queue is None:
            high = ledger.head - (self.rule.length - 1) * ledger.envs
            self.end[:] = backend.xp.maximum(high, ledger.oldest)
        else:
            backend.kernels.enqueue(
                ledger.cursors, self.queue, self._terminated, ledger.origin, self.rule
            )
        self._version = ledger.version

    def renumber(self, begin: Array) -> None:
        """Rebuild the queue with tickets that count from `begin`, as a saved one's did."""
        if self.queue is not None:
            self.end[:] = begin
            self.queue.decided[:] = 0
            if self.queue.mass is not None:
                self.queue.mass[:] = 0
            self._version = -1
        self.refresh()

    def any(self) -> bool:
        """Waits for a device."""
        return self.backend.xp.extremes(self.end - self.begin)[1] > 0

    def ids(self, tickets: Array) -> Array:
        if self.queue is None:
            return tickets
        return self.queue.ids[self.backend.xp.wrap(tickets, self.ledger.capacity)]

    def tickets(self, ids: Array) -> Array:
        """The tickets of valid starts."""
        if self.queue is None:
            return ids
        return self.queue.tickets[ids % self.ledger.capacity]

    def tickets_from(self, ids: Array) -> Array:
        """For any id, the ticket of its env's first valid start from there on, or `end`."""
        xp = self.backend.xp
        env = ids % self.ledger.envs
        begin, end = self.begin[env], self.end[env]
        if self.queue is not None:
            tickets = xp.where(ids >= self.queue.decided[env], end, self.tickets(ids))
            ids = xp.where(ids <= self.ids(begin), begin, tickets)
        return xp.minimum(xp.maximum(ids, begin), end)

    def contains(self, ids: Array) -> Array:
        env = ids % self.ledger.envs
        tickets = self.tickets(ids)
        queued = (tickets >= self.begin[env]) & (tickets < self.end[env])
        return queued if self.queue is None else queued & (self.ids(tickets) == ids)

    def uniform(self, stream: Stream, count: int) -> Array:
        """Ids [count], each valid start being equally likely."""
        return self.ids(self.backend.kernels.uniform(stream, self.begin, self.end, count)[:, 0])

    def all(self) -> Array:
        """Every valid start. Waits for a device."""
        blocks = ids_between(to_numpy(self.begin), to_numpy(self.end), 1 << 20)
        return self.ids(self.backend.xp.asarray(np.concatenate([np.zeros(0, np.int64), *blocks])))
