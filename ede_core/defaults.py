"""Default conversion options, shared by the library, its integrations and the command line."""

from typing import Final

DEFAULT_STOPPER: Final = "ranked"
DEFAULT_TOLERANCE: Final = 0.01
DEFAULT_CONFIDENCE: Final = 0.95
DEFAULT_GUARANTEE: Final = "per-class"
DEFAULT_SEED: Final = 0
