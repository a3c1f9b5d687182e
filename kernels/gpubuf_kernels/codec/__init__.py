"""Lossless frames. docs/compression-format.md defines the bytes and the terms."""
