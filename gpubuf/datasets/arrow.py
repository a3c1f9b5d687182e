"""Arrow and Parquet tables. Struct columns become nested names, and lists become axes."""

from pathlib import Path
from typing import Any

import numpy as np

from gpubuf.datasets.columns import File, require


class Arrow(File):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.pa = require("pyarrow", "pyarrow", f"Reading {path}")
        self.routes: dict[str, tuple[str, ...]] = {}
        self.table: Any = None
        self.loaded: dict[str, Any] = {}
        with path.open("rb") as handle:
            self.parquet = handle.read(4) == b"PAR1"
        if self.parquet:
            schema, rows = self._open().schema_arrow, self._open().metadata.num_rows
        else:
            schema, rows = self._open().schema, self._open().num_rows
        for field in schema:
            self._list(field, (field.name,), rows)

    def _open(self) -> Any:
        if self.table is None:
            source = self.pa.memory_map(str(self.path))
            if self.parquet:
                parquet = require("pyarrow.parquet", "pyarrow", f"Reading {self.path}")
                self.table = parquet.ParquetFile(source)
            else:
                self.table = self.pa.ipc.open_file(source).read_all()
        return self.table

    def _list(self, field: Any, route: tuple[str, ...], rows: int) -> None:
        types, kind, shape = self.pa.types, field.type, []
        if types.is_struct(kind):
            for child in kind:
                self._list(child, (*route, child.name), rows)
            return
        while types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            kind = kind.value_type
        if field.metadata and b"shape" in field.metadata:  # Minari's note on flattened infos
            shape = [int(size) for size in field.metadata[b"shape"].split(b",") if size]
        if types.is_boolean(kind):
            dtype: np.dtype = np.dtype(bool)
        elif types.is_integer(kind) or types.is_floating(kind):
            dtype = np.dtype(kind.to_pandas_dtype())
        else:
            dtype = np.dtype(str if types.is_string(kind) else object)
        self.routes["/".join(route)] = route
        self.declare("/".join(route), (rows, *shape), dtype)

    def read(self, key: str, start: int, out: np.ndarray) -> None:
        name, *inner = self.routes[key]
        if name not in self.loaded:
            table = self._open().read([name], use_threads=False) if self.parquet else self._open()
            table[name].validate(full=True)  # Arrow trusts offsets, and would crash on bad ones
            self.loaded[name] = table[name]
        for values in self.loaded[name].slice(start, len(out)).chunks:
            part, out = out[: len(values)], out[len(values) :]
            for child in inner:
                values = values.field(child)
            while self.pa.types.is_fixed_size_list(values.type):
                values = values.flatten()
            if values.null_count:
                raise ValueError("it has missing values")
            part[:] = values.to_numpy(zero_copy_only=False).reshape(part.shape)
        if len(out):
            raise EOFError("the column ends early")

    def close(self) -> None:
        self.table = None
        self.loaded.clear()
