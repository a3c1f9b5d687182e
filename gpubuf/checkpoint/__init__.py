"""Saving and loading what a buffer stores. docs/checkpoint-format.md defines the files."""

from gpubuf.checkpoint.folder import Folder, is_checkpoint
from gpubuf.checkpoint.loading import load
from gpubuf.checkpoint.saving import save

__all__ = ["Folder", "is_checkpoint", "load", "save"]
