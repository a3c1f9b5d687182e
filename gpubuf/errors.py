"""The exceptions that gpubuf adds."""


class NotReady(RuntimeError):
    """A sampler has nothing to draw yet."""


class FormatError(ValueError):
    """A dataset or checkpoint cannot be read. The message names the file and the cause."""
