"""What each program's files mean.

A format is a line of `FORMATS`: the signs that its files bear, and a function that describes their
episodes as `Run`s, with the help of a `Table`. Formats that vary one layout share a module.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from gpubuf.datasets.align import Run, Unopened
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats import (
    diffusion_policy,
    dreamer,
    drq,
    lerobot,
    maniskill,
    minari,
    native,
    robomimic,
    stable_worldmodel,
    storm_pickle,
    transitions,
)
from gpubuf.datasets.formats.table import numbered_groups
from gpubuf.errors import FormatError

Signs = Callable[[File], bool]
Scanner = Callable[[Iterator[File]], Iterable[Run | Unopened]]


class Format(NamedTuple):
    matches: Signs
    scan: Scanner


def arrays(*keys: str) -> Signs:
    return lambda file: file.columns.keys() >= {*keys}


def groups(prefix: str) -> Signs:
    return lambda file: any(numbered_groups(file, prefix))


def each(runs: Callable[[File], Iterable[Run]]) -> Scanner:
    """For files that have nothing to do with one another."""
    return lambda files: chain.from_iterable(map(runs, files))


# The first that matches wins.
FORMATS = {
    "lerobot": Format(lerobot.is_lerobot, lerobot.lerobot_episodes),
    "diffusion_policy": Format(arrays(diffusion_policy.ENDS), each(diffusion_policy.zarr_runs)),
    "stable_worldmodel": Format(
        arrays(*stable_worldmodel.INDEX), each(stable_worldmodel.indexed_runs)
    ),
    "gpubuf": Format(native.is_native, each(native.native_runs)),
    "storm_aligned": Format(storm_pickle.is_aligned, each(storm_pickle.aligned_runs)),
    "storm": Format(storm_pickle.is_storm, each(storm_pickle.storm_runs)),
    "vd4rl": Format(arrays("step_type", "observation", "action"), drq.vd4rl_runs),
    "dreamerv3": Format(dreamer.is_dreamerv3, dreamer.dreamerv3_runs),
    "exorl": Format(drq.is_exorl, drq.exorl_runs),
    "dreamer": Format(dreamer.is_dreamer, each(dreamer.dreamer_runs)),
    "macaw": Format(arrays("mc_rewards", "terminal_discounts"), each(transitions.macaw_runs)),
    "d4rl": Format(transitions.is_d4rl, transitions.d4rl_runs),
    "ogbench": Format(transitions.is_ogbench, each(transitions.ogbench_runs)),
    "minari": Format(minari.is_minari, minari.minari_episodes),
    "libero": Format(robomimic.is_libero, each(robomimic.libero_runs)),
    "robomimic": Format(groups(robomimic.PREFIX), each(robomimic.robomimic_runs)),
    "maniskill": Format(groups("traj_"), each(maniskill.maniskill_runs)),
}


def recognise(file: File) -> str:
    for name, format in FORMATS.items():
        if format.matches(file):
            return name
    keys = list(dict.fromkeys(key.split("/")[0] for key in [*file.listed, *file.groups]))
    if not keys:
        raise FormatError(f"{file.path}: is empty: it holds no arrays")
    raise FormatError(
        f"{file.path}: unknown format; it holds {keys[:12]}. If you know "
        "which program wrote it, name that with format=. If it is part of a dataset, name "
        "the folder of the whole."
    )
