"""The errors that a user can cause. Each message names the cause and the remedy."""

_MAX_MESSAGE_LENGTH = 2000
_EXCERPT_LENGTH = 200


class EdeError(Exception):
    """Base of every error that a user can cause."""

    def __str__(self) -> str:
        """A message this long quotes an argument such as a model's text, so its middle is omitted."""
        message = super().__str__()
        if len(message) <= _MAX_MESSAGE_LENGTH:
            return message
        omitted_count = len(message) - 2 * _EXCERPT_LENGTH
        start, end = message[:_EXCERPT_LENGTH], message[-_EXCERPT_LENGTH:]
        return f"{start} [{omitted_count:,} characters omitted] {end}"


class ModelError(EdeError):
    """The model is malformed, or cannot be matched exactly."""


class InputError(EdeError, ValueError):
    """The rows or options do not fit the model."""


class CellError(InputError):
    """One input value is invalid. `row` is a 0-based index, which a file reader maps to a line number."""

    def __init__(self, row: int, column: str, problem: str) -> None:
        super().__init__(row, column, problem)
        self.row, self.column, self.problem = row, column, problem

    def __str__(self) -> str:
        return f"row {self.row}, {self.column}: {self.problem}"


class FormatError(EdeError):
    """A `.ede` file cannot be read or written."""


class DriftWarning(UserWarning):
    """The guard measured more flips than the tolerance allows, and the predictor is now exact."""


def require(condition: object, problem: str) -> None:
    """Raise `ModelError` with the message `problem` unless `condition` holds."""
    if not condition:
        raise ModelError(problem)
