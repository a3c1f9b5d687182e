"""What each program's files mean.

A format is a module with two functions. `matches(file)` says whether a file bears its signs, and
`scan(files)` describes the files' episodes as `Run`s. `table` and `timesteps` are their helpers.
"""

from types import ModuleType

from gpubuf.datasets.containers.column import File
from gpubuf.datasets.formats import (
    d4rl,
    diffusion_policy,
    dreamer,
    dreamerv3,
    exorl,
    lerobot,
    libero,
    macaw,
    maniskill,
    minari,
    native,
    ogbench,
    robomimic,
    stable_worldmodel,
    storm_aligned,
    storm_pickle,
    vd4rl,
)
from gpubuf.errors import FormatError

# The first that matches wins.
FORMATS: dict[str, ModuleType] = {
    "lerobot": lerobot,
    "diffusion_policy": diffusion_policy,
    "stable_worldmodel": stable_worldmodel,
    "gpubuf": native,
    "storm_aligned": storm_aligned,
    "storm": storm_pickle,
    "vd4rl": vd4rl,
    "dreamerv3": dreamerv3,
    "exorl": exorl,
    "dreamer": dreamer,
    "macaw": macaw,
    "d4rl": d4rl,
    "ogbench": ogbench,
    "minari": minari,
    "libero": libero,
    "robomimic": robomimic,
    "maniskill": maniskill,
}


def recognise(file: File) -> str:
    for name, module in FORMATS.items():
        if module.matches(file):
            return name
    keys = list(dict.fromkeys(key.split("/")[0] for key in [*file.columns, *file.groups]))
    if not keys and not file.constants:
        raise FormatError(f"{file.path}: is empty: it holds no arrays")
    raise FormatError(
        f"{file.path}: unknown format; it holds {(keys or list(file.constants))[:12]}. If you know "
        "which program wrote it, name that with format=. If it is part of a dataset, name "
        "the folder of the whole."
    )
