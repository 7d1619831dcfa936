"""Stoppers fit candidate early-exit plans on validation rows. They contain no prediction-time code."""

from ede_core.errors import InputError
from ede_core.names import format_list
from ede_core.stoppers.cascades import CCAL, DBP, SPRT
from ede_core.stoppers.entropy import EDE
from ede_core.stoppers.protocol import Calibration, Progress, Stopper
from ede_core.stoppers.ranked.stopper import Ranked

__all__ = [
    "CCAL",
    "DBP",
    "EDE",
    "SPRT",
    "STOPPERS",
    "Calibration",
    "Progress",
    "Ranked",
    "Stopper",
    "create_stopper",
]

STOPPERS: dict[str, type] = {"ranked": Ranked, "ede": EDE, "ccal": CCAL, "dbp": DBP, "sprt": SPRT}


def create_stopper(name: str, *, two_sided: bool = False) -> Stopper:
    """Return the built-in stopper called `name`, with default parameters."""
    if name not in STOPPERS:
        raise InputError(f"there is no stopper named {name!r}. Choose from {format_list([*STOPPERS])}.")
    if not two_sided:
        return STOPPERS[name]()
    if not hasattr(STOPPERS[name], "two_sided"):
        raise InputError(f"{name!r} always exits to every class. Two-sided applies to ccal, dbp and sprt.")
    return STOPPERS[name](two_sided=True)
