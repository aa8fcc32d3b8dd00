"""The ways in which a run fails."""

from typing import TYPE_CHECKING

from auxfed_client.errors import InputError, UserCodeError

if TYPE_CHECKING:
    from auxfed.runs.result import Result

__all__ = ["DivergedError", "InputError", "RunError", "UserCodeError"]


class RunError(RuntimeError):
    """The machines failed the run: workers kept dying, or none could be started."""


class DivergedError(ArithmeticError):
    """The weights or the loss stopped being finite. `result` has the last finite weights."""

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message)
        self.result = result
