"""Allocating rings in device memory, in host memory or on disk, and refusing what cannot fit."""

import mmap
import os
import re
import shutil
import sys
import uuid
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from gpubuf._store.device import Device
from gpubuf.fields import Store

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
RING_NAME = re.compile(r"[0-9a-f]{32}\.ring")
_to_unpin: list[tuple[np.ndarray, torch.device]] = []
_inherited: list[np.ndarray] = []


class Need(NamedTuple):
    name: str
    store: Store
    nbytes: int


def size_text(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def too_big(needs: list[Need], cause: str) -> MemoryError:
    rows = (f"  {n.name}: {n.nbytes:,} bytes ({size_text(n.nbytes)}) in {n.store}" for n in needs)
    return MemoryError(
        f"the buffer does not fit: {cause}\n" + "\n".join(rows) + "\n"
        "Lower capacity, compress frames with Image(max_bytes=...), or move the buffer or a large "
        "field with store='host' or store=Path(folder)."
    )


def check_room(needs: list[Need], device: Device) -> None:
    """Host and disk pages are claimed when first written, so a lack of them would show late."""
    totals: dict[Store, int] = defaultdict(int)
    for need in needs:
        on_cpu = need.store == "device" and device.place.type == "cpu"
        totals["host" if on_cpu else need.store] += need.nbytes
    for store, total in totals.items():
        if total > (room := _room(store, device.place)):
            cause = f"it needs {size_text(total)} in {store}, which has {size_text(room)}"
            raise too_big(needs, cause)


def _room(store: Store, device: torch.device) -> float:
    if isinstance(store, Path):
        store.mkdir(parents=True, exist_ok=True)
        for path in store.iterdir():
            if RING_NAME.fullmatch(path.name) and not _in_use(path):
                path.unlink()  # its process was killed
            else:
                cause = "another buffer's steps" if RING_NAME.fullmatch(path.name) else path.name
                raise ValueError(
                    f"a store on disk needs an empty folder, and {store} holds {cause}"
                )
        return shutil.disk_usage(store).free
    if store == "device":
        return torch.cuda.get_device_properties(device).total_memory
    if os.name != "posix":
        return float("inf")  # Windows claims pages at once, so the allocation itself fails
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return physical if limit == "max" else min(physical, int(limit))


def _in_use(ring: Path) -> bool:
    with open(ring, "rb") as file:
        return not _claim(file)


def _claim(file: BinaryIO) -> bool:
    """Lock a file for as long as it is open or mapped, unless another holds the lock."""
    if sys.platform != "win32":  # there, a mapped file cannot be removed in any case
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def allocate(shape: tuple[int, ...], store: Store, device: Any) -> torch.Tensor:
    """Rows of bytes."""
    with torch.inference_mode(False):
        if isinstance(store, Path):
            return torch.from_numpy(_on_disk(shape, store))
        if store == "host" and not device.on_host:
            return _pinned(shape, device.runtime, device.place)
        return device.state(shape, torch.uint8)


def _on_disk(shape: tuple[int, ...], folder: Path) -> np.ndarray:
    with open(folder / f"{uuid.uuid4().hex}.ring", "x+b") as file:
        _claim(file)
        if hasattr(os, "posix_fallocate"):  # a disk that filled up later would kill the process
            os.posix_fallocate(file.fileno(), 0, shape[0] * shape[1])
        rows = np.memmap(file, np.uint8, "r+", shape=shape)
    weakref.finalize(rows, _remove, Path(file.name).absolute(), os.getpid())
    return rows


def _remove(path: Path, owner: int) -> None:
    """Rings mean nothing without their buffer's cursors, so they go with it."""
    if os.getpid() == owner:
        path.unlink(missing_ok=True)


def _pinned(shape: tuple[int, ...], runtime: Any, device: torch.device) -> torch.Tensor:
    """Pin ordinary pages: torch's pinned allocator would round the size up to a power of two."""
    nbytes = shape[0] * shape[1]
    if sys.platform == "linux":
        block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        block.madvise(mmap.MADV_DONTFORK)  # Linux would copy pinned pages into every child
    else:
        block = mmap.mmap(-1, nbytes)
    pages = np.frombuffer(block, np.uint8)
    portable_and_mapped = 3
    if int(runtime.cudart().cudaHostRegister(pages.ctypes.data, nbytes, portable_and_mapped)):
        with suppress(RuntimeError):  # CUDA would report the failure again at the next launch
            torch.ones(1, device=device)
        raise MemoryError(f"CUDA could not pin {size_text(nbytes)} of host memory")
    ring = torch.from_numpy(pages.reshape(shape))
    weakref.finalize(ring, _unpin, pages, runtime, device, os.getpid()).atexit = False
    return ring


def _unpin(pages: np.ndarray, runtime: Any, device: torch.device, owner: int) -> None:
    if os.getpid() != owner:
        _inherited.append(pages)  # a child may have put other memory at these addresses
        return
    _to_unpin.append((pages, device))
    # Waiting would ruin a graph's capture, so then the pages go with the next ones.
    while _to_unpin and not runtime.is_current_stream_capturing():
        pages, device = _to_unpin.pop()
        runtime.synchronize(device)  # a kernel may still be reading
        runtime.cudart().cudaHostUnregister(pages.ctypes.data)
