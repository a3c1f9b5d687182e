"""Recording Gymnasium vector environments."""

try:
    from gymnasium.vector import AutoresetMode  # noqa: F401
except ImportError as error:
    raise ImportError("gpubuf.gym needs Gymnasium: pip install 'gymnasium>=1.1'") from error

from gpubuf.gym.leaves import fields_for
from gpubuf.gym.recorder import Recorder

__all__ = ["Recorder", "fields_for"]
