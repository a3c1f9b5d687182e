"""The twins of `tally_gpu`. Here all envs are one group."""

from gpubuf_kernels.core.basics_twin import helper, ints
from gpubuf_kernels.core.structs import NOTHING_TO_DRAW
from gpubuf_kernels.ledger.queue_twin import tickets_of


def tally_bytes(envs: int) -> int:
    return 8 * (2 * envs + 1)


@helper
def tally(memory, envs, env, begin, size):
    """Note one env's range, after those of the envs before it."""
    words = ints(memory)
    words[env] = begin
    words[envs + env] = size + words[envs + env - 1] if env else size
    words[2 * envs] = min(size, words[2 * envs]) if env else size


@helper
def total_of(memory, envs):
    return ints(memory)[2 * envs - 1]


def tally_starts(given, call, work, first, stop):
    queue = given[0][0]
    envs = queue.cursors.envs
    for env in range(envs):
        begin, end = tickets_of(queue, env)
        tally(work, envs, env, begin, (end - begin) // envs)
    return 0 if total_of(work, envs) else NOTHING_TO_DRAW


@helper
def search(memory, envs, pick, spent):
    env, place, size = 0, pick, envs
    while size > 1:
        half = size // 2
        before = ints(memory)[envs + env + half - 1] - (env + half) * spent
        if before <= pick:
            env, place = env + half, pick - before
        size -= half
    return env, place


@helper
def pick(memory, envs, bits):
    words = ints(memory)
    chosen, least = bits % words[2 * envs - 1], words[2 * envs]
    if chosen < least * envs:
        env = chosen % envs
        return words[env] + chosen - env
    env, beyond = search(memory, envs, chosen - least * envs, least)
    return words[env] + (least + beyond) * envs
