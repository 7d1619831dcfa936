"""Parameter validation and search grids shared by the built-in stoppers."""

from collections.abc import Iterable
from numbers import Integral, Real

from ede_core.errors import InputError
from ede_core.stoppers.protocol import Calibration


def get_search_values[T](
    calibration: Calibration, fixed_value: T | None, default: T, grid: Iterable[T]
) -> list[T]:
    """Return `[fixed_value]` if it is set, else `grid` if a guarantee selects a plan, else `[default]`."""
    if fixed_value is not None:
        return [fixed_value]
    return [default] if calibration.guarantee is None else list(grid)


def check_number(name: str, value: object, low: float, high: float, *, include_low: bool = False) -> None:
    if value is None:
        return
    if not (isinstance(value, Real) and (low < float(value) < high or (include_low and value == low))):
        raise InputError(
            f"{name} must be a number in {'[' if include_low else '('}{low:g}, {high:g}), not {value!r}."
        )


def check_integer(name: str, value: object, minimum: int) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= minimum):
        raise InputError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
