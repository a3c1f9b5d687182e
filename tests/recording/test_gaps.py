"""No episode continues over a gap, whatever makes one."""

import itertools
import sys
from contextlib import suppress

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from gpubuf import Buffer
from gpubuf.gym import Recorder
from recording.simulators import (
    DISABLED,
    NEXT,
    SAME,
    Simulator,
    assert_all_recorded,
    buffer_device,
    column,
    episodes,
    play,
    record,
    started,
    transitions,
)


def interrupted(call, moment):
    """Raise KeyboardInterrupt at the line with this number among those that gpubuf runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("gpubuf."):
            return None
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def assert_nothing_invented(recorder, lost):
    recorder.reset()
    for env, log in enumerate(recorder.unwrapped.log):
        stored = transitions(recorder.buffer, env)
        if not recorder.unwrapped.final_key:  # a termination has its last observation again
            stored = [(*row[:-1], row[-1] + row[3]) for row in stored]
            log = [row for row in log if not row[4]]
        assert stored == [row for row in log if row in stored]
        assert len(stored) >= len(log) - lost and stored[-1] == log[-1]


CALLS = {
    "step": lambda recorder: recorder.step(recorder.unwrapped.actions()),
    "reset": lambda recorder: recorder.reset(),
    "partial reset": lambda recorder: recorder.reset(options={"env_idx": [0, 3]}),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("mode", "final_key"), [(NEXT, "-"), (DISABLED, "-"), (SAME, "final_obs"), (SAME, None)]
)
def test_ctrl_c_at_any_line(mode, final_key, call):
    for moment in itertools.count():
        recorder = started(Simulator(mode, (3, 3, 2, 9), final_key=final_key), 2)
        if not interrupted(lambda: CALLS[call](recorder), moment):  # noqa: B023
            break
        # The step before lacks its successor, this one is lost, and the next lacks its start.
        assert_nothing_invented(play(recorder, 5), lost=3)
    assert moment > 50


def test_a_second_ctrl_c_while_the_first_is_handled(monkeypatch):
    def fail(actions):
        Simulator.step(recorder.unwrapped, actions)
        raise OSError

    def step():
        with monkeypatch.context() as patch, suppress(OSError):
            patch.setattr(recorder.unwrapped, "step", fail)
            play(recorder, 1)

    for moment in itertools.count():
        recorder = started(Simulator(NEXT, (3, 9)), 2)
        if not interrupted(step, moment):
            break
        assert_nothing_invented(play(recorder, 4), lost=3)
    assert moment > 50


@pytest.mark.parametrize("final_key", ["final_obs", None])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_env_that_fails_keeps_every_finished_step(backend, mode, final_key):
    class Failing(Simulator):
        def step(self, actions):
            result = super().step(actions)
            if self.count[0] == 13:
                raise OSError
            return result

    recorder = started(Failing(mode, (9, 9), buffer_device(), final_key), 2)
    with pytest.raises(OSError):
        play(recorder, 1)
    assert episodes(recorder.buffer, 0) == [[10, 11, 12]]
    assert episodes(play(recorder, 3).buffer, 0) == [[10, 11, 12], [14, 15]]


def test_what_is_refused_before_the_env_moves_costs_nothing():
    recorder = started(Simulator(SAME, (5, 5)), 1)
    with pytest.raises(ValueError, match="'action'"):
        recorder.step(np.zeros((2, 3), np.float32))
    recorder.buffer.frozen = True
    for call in CALLS.values():
        with pytest.raises(RuntimeError, match="frozen"):
            call(recorder)
    recorder.buffer.frozen = False
    assert_all_recorded(play(recorder, 2))


def test_a_reset_with_nothing_to_write_may_find_the_buffer_frozen():
    recorder = record(Simulator(SAME))
    recorder.buffer.frozen = True
    recorder.reset()
    recorder.buffer.frozen = False
    assert_all_recorded(play(recorder, 2))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_resumed_run_begins_new_episodes(backend, mode, tmp_path):
    simulator = Simulator(mode, (9, 9), buffer_device())
    started(simulator, 2).buffer.save(tmp_path / "run")
    recorder = Recorder(simulator, Buffer.load(tmp_path / "run"))
    recorder.reset()
    buffer = play(recorder, 2).buffer
    assert column(buffer, 1) == [10, 11, 20, 21]
    assert (column(buffer, 1, "is_first"), column(buffer, 1, "is_last")) == (
        [1, 0, 1, 0],
        [0, 1, 0, 0],
    )


def test_two_recorders_never_join_their_episodes():
    first = started(Simulator(SAME, (9, 9)))
    second = Recorder(Simulator(SAME, (9, 9)), first.buffer)
    for _ in range(2):
        second.reset()
    for recorder in (first, second, first):
        play(recorder, 2)
    second.reset()
    assert episodes(first.buffer, 0) == [[10, 11, 12], [20, 21, 22], [12, 13, 14]]


def test_steps_added_by_hand_are_not_continued():
    other = started(Simulator(SAME, (9, 9)), 2).buffer.steps(0)
    other["is_first"][0] = False
    recorder = started(Simulator(SAME, (9, 9)))
    recorder.buffer.extend(other, env=0)
    assert episodes(play(recorder, 1).buffer, 0) == [[10, 11], [10]]


def test_steps_added_by_hand_end_only_their_envs_episode_and_lose_nothing():
    recorder = started(Simulator(SAME, (9, 9)), 2)
    recorder.buffer.extend({k: v[:1] for k, v in recorder.buffer.steps(0).items()}, env=0)
    play(recorder, 1)
    assert episodes(recorder.buffer, 0) == [[10, 11, 12], [10], [12]]
    assert [len(episode) for episode in episodes(recorder.buffer, 1)] == [3]


def test_a_cleared_buffer_gets_no_lone_final_observation():
    recorder = started(Simulator(SAME, (9, 9)), 2)
    recorder.buffer.clear()
    recorder.reset()
    assert episodes(play(recorder, 1).buffer, 0) == [[20]]
