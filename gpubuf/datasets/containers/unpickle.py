"""Pickles of plain data, built from their opcodes without calling anything that they name.

`pickle.Unpickler` is not safe even with a list of allowed names: hashing a key of nested tuples
overflows the C stack, one damaged memo index fills gigabytes, and NumPy's constructors take bytes
for pointers. Here only text is hashed, and arrays are records whose bytes can stay in the file.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from gpubuf.datasets.refusals import Refusal

LONG_BYTES = 1 << 20  # longer values are left in the file
# For compressed pickles: what any may unpack to, and how much more for each byte of the file.
FREE_BYTES, BYTES_PER_BYTE = 256 << 20, 1000
FREE_OPCODES, OPCODES_PER_BYTE = 10**6, 16

OPCODES = {op.code.encode("latin1"): op for op in pickletools.opcodes}
LENGTH_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
VALUE_OPCODES = {
    *LENGTH_BYTES,
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT", "NONE"),
    *("SHORT_BINBYTES", "SHORT_BINSTRING", "BINSTRING"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
}


@dataclass(frozen=True)
class Extent:
    """Bytes that were left in the file."""

    offset: int
    size: int


class PickledDtype:
    def __init__(self, code: Any, *_: object) -> None:
        plain = isinstance(code, str) and code.isalnum() and len(code) <= 3
        self.value = np.dtype(code if plain else object)

    def build(self, state: tuple) -> None:
        self.value = self.value.newbyteorder(">" if state[1] == ">" else "<")


class PickledArray:
    """Takes the arguments of NumPy's `_frombuffer`, or later the state of an `ndarray`."""

    def __init__(
        self, data: Any, dtype: PickledDtype, shape: tuple = (), order: Any = "C", axes: Any = None
    ) -> None:
        if len(shape) > 64 or not all(isinstance(n, int) and 0 <= n < 1 << 63 for n in shape):
            raise ValueError("an array has an impossible shape")
        self.data, self.dtype, self.shape = data, dtype.value, tuple(shape)
        self.order, self.axes = "F" if order == "F" else "C", axes

    def build(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        PickledArray.__init__(self, data, dtype, shape, "F" if fortran else "C")


STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": lambda *_: None,
    "numpy.dtype": PickledDtype,
    "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(b"", PickledDtype("O")),
    "numpy.core.multiarray.scalar": lambda dtype, data: PickledArray(data, dtype),
    "numpy.core.numeric._frombuffer": PickledArray,
    "_codecs.encode": lambda text, _: text,  # protocol 2 writes bytes as Latin-1 text
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": lambda: {},
}


def stand_in(module: Any, name: Any) -> Callable[..., Any]:
    full = ".".join([module, name])[:200]
    if (found := STAND_INS.get(full.replace("numpy._core.", "numpy.core."))) is None:
        raise Refusal(
            f"refused, because the pickle refers to {full!r} and that could run code; "
            "it may hold only NumPy arrays, numbers, lists and dicts"
        )
    return found


def set_items(mapping: dict, items: list[Any]) -> None:
    """Only short text can name an array, so the items of other keys are dropped."""
    for key, value in zip(items[::2], items[1::2], strict=True):
        if isinstance(key, str) and len(key) <= 1000:
            mapping[key] = value
        elif isinstance(key, tuple) and any(isinstance(part, tuple) for part in key[:100]):
            raise Refusal("has a key that nests tuples")


class Unpickler:
    """Reads one pickle from a stream, which a file of `file_bytes` holds or unpacks to."""

    def __init__(self, stream: IO[bytes], file_bytes: int) -> None:
        self.stream, self.position, self.opcodes = stream, 0, 0
        self.most_bytes = FREE_BYTES + BYTES_PER_BYTE * file_bytes
        self.most_opcodes = FREE_OPCODES + OPCODES_PER_BYTE * file_bytes
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []  # the stacks below each open MARK
        self.memo: dict[int, Any] = {}

    def _advance(self, size: int) -> None:
        self.position += size
        if self.position > self.most_bytes:
            raise Refusal(f"is damaged, or unpacks to over {BYTES_PER_BYTE:,} times its size")

    def read(self, size: int) -> bytes:
        self._advance(size)
        if len(data := self.stream.read(size)) < size:
            raise EOFError("the pickle ends early")
        return data

    def readline(self) -> bytes:
        line = self.stream.readline(1000)
        self._advance(len(line))
        return line

    def _bytes(self, size: int) -> bytes | Extent:
        if size <= LONG_BYTES:
            return self.read(size)
        self._advance(size)
        self.stream.seek(self.position)
        return Extent(self.position - size, size)

    def load(self) -> Any:
        while (op := OPCODES[self.read(1)]).name != "STOP":
            self.opcodes += 1
            if self.opcodes > self.most_opcodes:
                raise Refusal(f"unpacks to over {OPCODES_PER_BYTE} values for each of its bytes")
            argument: Any
            if op.name in LENGTH_BYTES:
                argument = self._bytes(int.from_bytes(self.read(LENGTH_BYTES[op.name]), "little"))
            else:
                argument = op.arg and op.arg.reader(self)  # type: ignore[arg-type]
            self._apply(op.name, argument)
        return self.stack.pop()

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.marked.pop()
        return items

    def _apply(self, name: str, argument: Any) -> None:
        match name:
            case _ if name in VALUE_OPCODES:
                self.stack.append(argument)
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                self.stack.append(self.memo[argument])
            case "NEWTRUE" | "NEWFALSE":
                self.stack.append(name == "NEWTRUE")
            case "MARK":
                self.marked.append(self.stack)
                self.stack = []
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                self.stack.append(tuple(self._pop(0 if name == "EMPTY_TUPLE" else int(name[-1]))))
            case "TUPLE" | "FROZENSET":
                items = self._pop_marked()
                self.stack.append(tuple(items) if name == "TUPLE" else None)
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":  # a set has no rows, so it is dropped
                self.stack.append([] if name == "EMPTY_LIST" else {})
            case "APPEND" | "APPENDS":
                items = self._pop(1) if name == "APPEND" else self._pop_marked()
                self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_marked()
                set_items(self.stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                self.stack.append(stand_in(*(argument.split(" ") if argument else self._pop(2))))
            case "REDUCE":
                function, arguments = self._pop(2)
                self.stack.append(function(*arguments[:6]))
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].build(state)
            case "ADDITEMS":
                self._pop_marked()
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                raise Refusal(f"is damaged, or holds more than plain data (opcode {name})")
