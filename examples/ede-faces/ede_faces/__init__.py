"""A face detector built on EDE's protocol. No module is imported here, since EDE loads every adapter."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

DEFAULT_TOLERANCE = 0.05
"""Maximum fraction of face windows that early exit may reject. Several windows overlap each face."""
