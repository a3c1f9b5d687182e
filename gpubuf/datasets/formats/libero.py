"""LIBERO: robomimic's groups, but each row of `obs` is recorded after its action.

No row holds the first observation, so the first action and reward belong to no step.
"""

from collections.abc import Iterable, Iterator

from gpubuf.datasets.align import Run
from gpubuf.datasets.containers.column import File
from gpubuf.datasets.containers.hdf5 import Hdf5
from gpubuf.datasets.formats import robomimic
from gpubuf.datasets.formats.table import Table
from gpubuf.datasets.refusals import blaming


def matches(file: File) -> bool:
    """Its raw recordings have no `obs`, and one with `next_obs` has been through robomimic."""
    if not isinstance(file, Hdf5) or not robomimic.matches(file):
        return False
    inner = {name.rpartition("/")[2] for name in file.groups}
    with blaming(file.path):
        signed = "bddl_file_name" in file.handle["data"].attrs
    return signed and "obs" in inner and "next_obs" not in inner


def libero_run(table: Table) -> Run:
    observations, results = table.observations(table.group("obs")), table.results("rewards")
    return Run(
        table.where,
        table.lengths(),
        observations,
        results,
        table.columns,
        table.flags("dones", required=False),
        late=(*results, "terminated", "states"),  # states are recorded before the action
    )


def scan(files: Iterable[File]) -> Iterator[Run]:
    for file in files:
        yield from robomimic.demos(file, libero_run)
