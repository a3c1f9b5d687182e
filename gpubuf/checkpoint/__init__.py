"""Saving and loading buffers. docs/checkpoint-format.md defines the files."""

from gpubuf.checkpoint.folder import Folder, is_checkpoint
from gpubuf.checkpoint.loading import load
from gpubuf.checkpoint.saving import save
from gpubuf.checkpoint.snapshot import from_snapshot, snapshot

__all__ = ["Folder", "from_snapshot", "is_checkpoint", "load", "save", "snapshot"]
