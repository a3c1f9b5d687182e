"""The twin of `account_gpu`."""

from gpubuf_kernels.core.basics_twin import (
    address_of,
    array,
    bytes_at,
    flag_bits,
    helper,
    ints,
    set_flag,
)
from gpubuf_kernels.ledger.cursors_twin import show_boundary
from gpubuf_kernels.move.write import (
    COUNTS,
    ENVS,
    FIRST,
    FLOORS,
    HEADS,
    LANES,
    LAST,
    LENGTH,
    MASK,
    POSITIONS,
    SIZE,
    SKIP,
    STAGED,
    TARGETS,
)


@helper
def _given(address, row, flag):
    return address != 0 and flag_bits(address, row, flag) != 0


@helper
def _account_in_lockstep(cursors, targets):
    """One step for all envs, if they stand at the same one. These loops can be vectorised."""
    envs, first, apart = cursors.envs, cursors.head[0], 0
    for env in range(envs):
        apart |= cursors.head[env] - env - first
    if apart:
        return False
    row, floor = first % cursors.capacity, first + envs - cursors.capacity
    for env in range(envs):
        targets[env], cursors.head[env] = row + env, first + envs + env
        cursors.oldest[env] = max(cursors.oldest[env], floor + env)
    return True


def account(given, call, work, first, stop):
    cursors, first_flag, last_flag, _, work_bytes, _ = given[0][0]
    envs, capacity, episodic = cursors.envs, cursors.capacity, address_of(cursors.bounds) != 0
    size, lanes, length = call[SIZE], call[LANES], call[LENGTH]
    targets, positions = ints(array(work, size, TARGETS)), ints(array(work, size, POSITIONS))
    finals, each = size > length * lanes, size // lanes
    plain = not (episodic or call[ENVS] or call[MASK] or call[SKIP] or work_bytes > STAGED)
    if plain and size == envs == lanes and _account_in_lockstep(cursors, targets):
        return 0
    for row in range(size):
        targets[row] = positions[row] = -1
    for lane in range(lanes):
        env = ints(call[ENVS])[lane] if call[ENVS] else lane
        head = cursors.head[env] + call[SKIP] * envs
        oldest = head if call[SKIP] else cursors.oldest[env]
        ints(array(work, size, HEADS))[lane], ints(array(work, size, FLOORS))[lane] = head, oldest
        ints(array(work, size, COUNTS))[lane] = count = 0
        if call[MASK] and not bytes_at(call[MASK])[lane]:
            continue
        closed = call[SKIP] != 0 or cursors.closed[env] != 0
        target, number = head % capacity, cursors.episode[env] % capacity if episodic else 0
        if _given(call[FIRST], lane, first_flag):
            show_boundary(cursors, env)
        for time in range(length):
            row = time * lanes + lane
            opens = closed or _given(call[FIRST], row, first_flag)
            closed = _given(call[LAST], row, last_flag)
            ends = closed or (time + 1 < length and _given(call[FIRST], row + lanes, first_flag))
            if episodic and opens:
                cursors.episode[env] += envs
                number = cursors.episode[env] % capacity
                cursors.bounds[2 * number] = head
            for later in range(finals and closed, -1, -1):  # the step, then its final observation
                targets[row] = -1 if later and capacity == envs else target
                positions[row] = lane * each + count
                head, count = head + envs, count + 1
                if episodic:
                    cursors.episode_of[target], cursors.bounds[2 * number + 1] = number, head
                    set_flag(cursors.is_first, target, opens)
                    set_flag(cursors.is_last, target, ends and not later)
                target += envs if target + envs < capacity else envs - capacity
                row, opens = row + length * lanes, False
        ints(array(work, size, COUNTS))[lane] = count
        cursors.head[env], cursors.oldest[env] = head, max(oldest, head - capacity)
        if episodic:
            cursors.closed[env] = closed
    return 0
