"""A signal may come at any moment, and its handler may save, raise or return."""

import random
import signal
import threading
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import pytest

from builders import FLAG, NUMBER
from gpubuf import Buffer, Image, Prioritized, Windows
from gpubuf.checkpoint import Folder

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")


@contextmanager
def alarm(seconds, handler):
    earlier = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


class Run:
    """A full ring whose steps number themselves, and whose "a" and "b" are overwritten together."""

    def __init__(self, max_bytes=None, **options):
        fields = dict.fromkeys(("step", "a", "b"), NUMBER) | {"is_last": FLAG}
        self.buffer = Buffer(fields | {"obs": Image((8, 8, 3), max_bytes=max_bytes)}, 6, **options)
        self.sampler = Windows(self.buffer, 2, episodes="within", pixels=None, select=Prioritized())
        self.done, self.turn = 0, 0
        self.add(6)
        for _ in range(4):
            self.work()

    def add(self, count):
        steps = np.arange(self.done, self.done + count)
        values = dict.fromkeys(("step", "a", "b"), steps) | {"is_last": steps % 4 == 3}
        values["obs"] = np.broadcast_to(
            steps.astype(np.uint8)[:, None, None, None], (count, 8, 8, 3)
        )
        self.buffer.add(values) if count == 1 else self.buffer.extend(values, env=0)
        self.done += count

    def work(self):
        self.turn += 1
        self.add([1, 1, 3, 9][self.turn % 4])
        batch = self.sampler.sample(2)
        self.check(batch)
        self.buffer.update(batch["id"], dict.fromkeys("ab", batch["step"] + self.turn))
        self.sampler.selector.update(batch["start_id"], batch["a"][:, 0])

    def check(self, steps):
        assert (steps["step"].diff() == 1).all() and (steps["a"] == steps["b"]).all()
        assert (steps["obs"].flatten(-3) == steps["step"][..., None] % 256).all()

    def check_whole(self, buffer):
        """Returns how many steps it has had."""
        self.check(steps := buffer.steps())
        assert int(steps["step"][-1]) + 1 >= self.done
        return int(steps["step"][-1]) + 1


def trials(backend):
    """Delays that reach every part of a round of work."""
    count, longest = {"cpu": (300, 3e-4), "interpreter": (6, 0.6)}.get(backend, (40, 0.03))
    rng = random.Random(0)
    return [rng.uniform(1e-6, longest) for _ in range(count)]


@pytest.mark.parametrize("kind", ["raw", "compressed", "on disk"])
def test_an_exception_at_any_moment_leaves_a_consecutive_run_and_no_lock(backend, kind, tmp_path):
    run = Run(
        **{"raw": {}, "compressed": {"max_bytes": 2000}, "on disk": {"store": tmp_path}}[kind]
    )

    def interrupt():
        raise KeyboardInterrupt

    for delay in trials(backend):
        with suppress(KeyboardInterrupt), alarm(delay, interrupt):
            for _ in range(100):
                run.work()
        run.done = run.check_whole(run.buffer)
        other = threading.Thread(target=len, args=[run.buffer], daemon=True)
        other.start()
        other.join(30)
        assert not other.is_alive()
        run.add(3)


def test_a_handler_can_save_and_then_let_the_run_go_on(backend, tmp_path):
    run, saved = Run(), []

    def save():
        run.buffer.save(tmp_path, extra={"sampler": run.sampler.state_dict()})
        saved.append(run.check_whole(Buffer.load(tmp_path)))

    for number, delay in enumerate(trials(backend)[:60]):
        with alarm(delay, save):
            while len(saved) <= number:
                run.work()
    loaded = Buffer.load(tmp_path)
    Windows(loaded, 2, episodes="within", select=Prioritized()).load_state_dict(
        loaded.extra["sampler"]
    )


def test_a_handler_that_adds_during_a_draw_does_not_tear_it():
    run, added = Run(device="cpu"), []
    for number, delay in enumerate(trials("cpu")):
        with alarm(delay, lambda: added.append(run.add(5))):
            while len(added) <= number:
                run.check(run.sampler.sample(4))


def test_a_handler_that_saves_during_a_save_comes_after_it(tmp_path, monkeypatch):
    run, write = Run(device="cpu"), Folder.write
    signalled = []

    def signalling(*args):
        if not signalled:
            signalled.append(signal.raise_signal(signal.SIGALRM))
        return write(*args)

    monkeypatch.setattr("gpubuf.checkpoint.Folder.write", signalling)
    with alarm(0, lambda: run.buffer.save(tmp_path, extra="pre-empted")):
        run.buffer.save(tmp_path, extra="periodic")
    assert Buffer.load(tmp_path).extra == "pre-empted"


def test_ctrl_c_stops_a_save_and_leaves_the_earlier_one(tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    run = Run(device="cpu")
    run.buffer.save(tmp_path, extra=1)
    with monkeypatch.context() as patch:
        patch.setattr(
            "gpubuf.checkpoint.saving.progress",
            lambda *_: signal.raise_signal(signal.SIGINT) or nullcontext(),
        )
        run.add(2)
        with pytest.raises(KeyboardInterrupt):
            run.buffer.save(tmp_path, extra=2)
    assert Buffer.load(tmp_path).extra == 1
    run.work()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
