"""Arrow and Parquet tables. Struct columns become nested names, and lists become axes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpubuf.datasets.containers.column import File
from gpubuf.datasets.refusals import Refusal, check_nesting, require

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

MOST_VALUES = 1 << 28  # in one column of a row group, which is decoded whole


class Arrow(File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.pa = require("pyarrow", "pyarrow", f"Reading {path}")
        self.routes: dict[str, tuple[str, ...]] = {}
        with path.open("rb") as handle:
            self.parquet = handle.read(4) == b"PAR1"
        if self.parquet:
            metadata, schema = self.table.metadata, self.table.schema_arrow
            groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
            counts = (g.column(i).num_values for g in groups for i in range(g.num_columns))
            if max(counts, default=0) > MOST_VALUES:
                raise Refusal(f"a column has over {MOST_VALUES:,} values in one row group")
            heights = [group.num_rows for group in groups]
        else:
            heights, schema = [self.table.num_rows], self.table.schema
        self.starts = np.cumsum([0, *heights])  # of the row groups
        for field in schema:
            self._list(field, (field.name,))

    @property
    def table(self) -> pyarrow.Table | pyarrow.parquet.ParquetFile:
        return self.opened(self.path, self._open)

    def _open(self) -> pyarrow.Table | pyarrow.parquet.ParquetFile:
        source = self.pa.memory_map(str(self.path))
        if self.parquet:
            return require("pyarrow.parquet", "pyarrow", f"Reading {self.path}").ParquetFile(source)
        return self.pa.ipc.open_file(source).read_all()

    def _list(self, field: pyarrow.Field, route: tuple[str, ...]) -> None:
        check_nesting(len(route))
        types, key = self.pa.types, "/".join(route)
        kind = getattr(field.type, "storage_type", field.type)
        if types.is_struct(kind):
            for child in kind:
                self._list(child, (*route, child.name))
            return
        self.routes[key], shape = route, []
        while self._is_list(kind):
            shape.append(getattr(kind, "list_size", -1))
            kind = kind.value_type
        if types.is_boolean(kind):
            dtype: np.dtype = np.dtype(bool)
        elif types.is_integer(kind) or types.is_floating(kind):
            dtype = np.dtype(kind.to_pandas_dtype())
        else:
            text = types.is_string(kind) or types.is_large_string(kind)
            dtype = np.dtype(str if text else object)
        if -1 in shape:  # only the values tell how long these lists are
            try:
                shape = list(self.band(key, 0, 1)[1].shape[1:]) if self.starts[-1] else []
            except Refusal:
                shape, dtype = [], np.dtype(object)
        if field.metadata and b"shape" in field.metadata:  # Minari's note on flattened infos
            shape = [int(size) for size in field.metadata[b"shape"].split(b",") if size]
        self.declare(key, (int(self.starts[-1]), *shape), dtype)

    def _is_list(self, kind: pyarrow.DataType) -> bool:
        types = self.pa.types
        return types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind)

    def band(self, key: str, start: int, stop: int) -> tuple[int, np.ndarray]:
        name, *inner = self.routes[key]
        group = int(self.starts.searchsorted(start, "right")) - 1
        table = self.table
        if self.parquet:
            table = table.read_row_group(group, [name], use_threads=False)
        chunks, first = table[name].chunks, int(self.starts[group])
        while first + len(chunks[0]) <= start:
            first += len(chunks.pop(0))
        values, shape = chunks[0], [len(chunks[0])]
        values.validate(full=True)  # Arrow trusts offsets, and would crash on bad ones
        for child in inner:
            values = values.flatten()[values.type.get_field_index(child)]
        values = getattr(values, "storage", values)
        while self._is_list(values.type) and not values.null_count:
            if hasattr(values.type, "list_size"):
                shape.append(values.type.list_size)
            elif len(sizes := np.unique(np.diff(values.offsets))) == 1:
                shape.append(int(sizes[0]))
            else:
                raise Refusal("has uneven rows")
            values = values.flatten()
        if values.null_count:
            raise Refusal("has missing values")
        return first, values.to_numpy(zero_copy_only=False).reshape(shape)
