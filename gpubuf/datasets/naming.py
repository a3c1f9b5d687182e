"""Which of a dataset's fields are delivered, and under which names.

Fields go by the names that the formats give them, their *sources*, until they leave.
"""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence

from gpubuf.datasets.align import STEP_FLAGS, Run
from gpubuf.errors import FormatError

ALWAYS = re.compile("|".join([*STEP_FLAGS, "reward", "action(/.*)?"]))


class Names:
    """`available` maps every name that can be delivered to its source.

    Args:
        added: sources that the files need not have, such as the reward of `relabel`.
    """

    def __init__(
        self, where: str, runs: Sequence[Run], rename: Mapping[str, str], added: Collection[str]
    ) -> None:
        self.where = where
        self._observations, self._left_out = runs[0].observations, dict(runs[0].left_out)
        usual = [name for run in runs for name in (*run.observations, *run.results)]
        self._usual = dict.fromkeys([*usual, *added, *STEP_FLAGS])
        extras = dict.fromkeys(name for run in runs for name in run.extras)
        self.available = self._renamed(list(self._usual | extras), rename)

    def _source(self, key: str, sources: Collection[str]) -> str | None:
        """The field called `key`, by its own name or an observation's name in the file."""
        if key in sources:
            return key
        observations = self._observations.items()
        found = [name for name, column in observations if f"/{column.key}".endswith(f"/{key}")]
        return found[0] if len(found) == 1 else None

    def _renamed(self, sources: list[str], rename: Mapping[str, str]) -> dict[str, str]:
        names = {}
        for key, name in rename.items():
            source = self._source(key, sources)
            if source is None:
                raise FormatError(f"{self.where}: has no {key!r} to rename; it has {sources}")
            names[source] = name
        # An extra that was not asked for gives way to a field that takes its name.
        kept = [s for s in sources if s in names or s in self._usual or s not in names.values()]
        available = {names.get(source, source): source for source in kept}
        if len(available) < len(kept):
            raise ValueError(f"rename={dict(rename)} would give two fields the same name")
        return available

    def sources(self, keys: str | Collection[str]) -> set[str]:
        """The sources that some names stand for. A group's name stands for all in it."""
        found = set()
        for key in [keys] if isinstance(keys, str) else keys:
            known = self.available.values()
            source = self.available.get(key) or self._source(key, known)
            members = [s for s in known if s.startswith((f"{key}/", f"{key}."))]
            if key in self._left_out:
                raise FormatError(f"{self.where}: {key!r} holds {self._left_out[key]}")
            if source is None and not members:
                raise FormatError(f"{self.where}: has no {key!r}; it has {list(self.available)}")
            found.update(members if source is None else [source])
        return found

    def delivered(self, keys: Collection[str] | None, also: Collection[str]) -> dict[str, str]:
        """The names that `keys` asks for. Without it, the usual ones, the renamed and `also`."""
        if keys is not None:
            wanted = self.sources(keys)
        else:
            renamed = (source for name, source in self.available.items() if name != source)
            wanted = {*self._usual, *renamed, *also}
            for name, held in self._left_out.items():
                warnings.warn(f"{self.where}: leaving out {name!r}: it holds {held}", stacklevel=2)
        return {n: s for n, s in self.available.items() if s in wanted or ALWAYS.fullmatch(s)}
