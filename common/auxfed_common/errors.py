"""The ways in which a run fails, and whose fault each one is.

A command exits with one of these statuses:

- 0 means that the run finished, or was ended by `auxfed stop`.
- 2 means a bad setting or file, or a run in which no round had an update, whose status is then
  `untrained`.
- 3 means that the run diverged. The last finite weights are kept. A local loss of 10⁴ times the
  first one counts as divergence, or 10¹⁵ times if the loss isn't cross-entropy, unless a rule
  bounds each client. Under privacy, only weights that aren't finite count.
- 130 and 143 follow Ctrl-C and SIGTERM, and the state is saved. Workers that hold clients' states
  get 25 s to end their tasks first, and otherwise a warning names the last checkpoint.
- 1 means anything else. The message says whether your code raised, memory ran out, or the fault is
  auxfed's.
"""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from auxfed import Result

OUR_PACKAGES = ("auxfed", "auxfed_client", "auxfed_common", "aux_opt")

_LIBRARIES = ("torch", "numpy", "ray", "llvmlite")
"""Our own code calls these as much as the user's does."""
_MODEL_CODE = ("torch.nn.", "torch.autograd", "torch.utils.data")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")
_UNSUPPORTED = {
    "does not have a deterministic implementation": (
        "execution.deterministic: the model uses an operation that can't be repeated exactly on a "
        "GPU, such as the backward pass of adaptive pooling. Replace it, or set this to false"
    ),
    "Failed to find C compiler": (
        "torch compiles some GPU operations with Triton, which needs a C compiler. Install gcc, or "
        "set TORCH_DISABLE_NATIVE_JIT=1"
    ),
}


class InputError(ValueError):
    """A setting, a file or a model can't be used as it is. The message says which and why."""


class NoUpdateError(InputError):
    """The run ended, and no round had used an update."""


class UserCodeError(RuntimeError):
    """A model, loss, dataset or algorithm raised. The message has its traceback and the place."""


class RunError(RuntimeError):
    """The run failed through no mistake of yours: workers died, memory ran out, or auxfed erred."""


class _MemoryRanOut(RunError):
    """Its message ends with a line of advice."""


class DivergedError(ArithmeticError):
    """The weights or the loss stopped being finite.

    Attributes:
        result: The `Result` of the run, with the last finite weights.
    """

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message)
        self.result = result


class StopRun(Exception):
    """Raise it in a callback to end the run after this round, saved, with the status stopped."""


@contextmanager
def user_errors(place: str) -> Iterator[None]:
    """Reports an exception as the user's. It is for calls that run nothing but their code."""
    try:
        yield
    except (InputError, UserCodeError, RunError):
        raise
    except Exception as error:
        raise _explained(error, place, users=True) from None


@contextmanager
def attributed_errors(place: str) -> Iterator[None]:
    """Reports an exception as the user's if it came through their code, and otherwise as ours."""
    try:
        yield
    except (InputError, UserCodeError, RunError):
        raise
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        users = any(_is_users(frame.f_globals.get("__name__", "")) for frame in frames)
        raise _explained(error, place, users) from None


def _is_users(module: str) -> bool:
    others = (*OUR_PACKAGES, *_LIBRARIES, *sys.stdlib_module_names)
    return module.startswith(_MODEL_CODE) or module.partition(".")[0] not in others


def _explained(error: Exception, place: str, users: bool) -> Exception:
    """Returns an error that holds the traceback as text, so that it can cross machines."""
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    ):
        return _MemoryRanOut(
            f"Memory ran out {place}: {str(error) or 'MemoryError'}\nTry a smaller "
            "local.batch_size, algorithm.probe_batch_size or execution.chunk_size, or fewer workers"
        )
    for words, advice in _UNSUPPORTED.items():
        if isinstance(error, RuntimeError) and words in str(error):
            return InputError(f"{advice}. This was raised {place}: {str(error).split('. ')[0]}")
    trace = f"{''.join(traceback.format_exception(error))}This was raised {place}."
    if users:
        return UserCodeError(trace)
    return RunError(f"{trace} It is a fault in auxfed itself: please report it.")


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Reports a library's failure to read a file as bad input. Each has its own exceptions."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what}: can't be read: {str(error).strip()}") from error


@contextmanager
def advised(advice: str) -> Iterator[None]:
    """Adds a line, if there is one, to an error that is the user's to mend."""
    try:
        yield
    except (InputError, UserCodeError) as error:
        if advice and advice not in str(error):
            error.args = (f"{error}\n{advice}",)
        raise


@contextmanager
def memory_advice(advice: Callable[[], str]) -> Iterator[None]:
    """Gives better advice for memory that ran out, where more is known of the work."""
    try:
        yield
    except _MemoryRanOut as error:
        raise RunError("\n".join([*str(error).splitlines()[:-1], advice()])) from None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or else the known names."""
    by_lower_case = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    options = list(by_lower_case.values())
    return f"Choose from {', '.join(options[:20])}{', …' if len(options) > 20 else '.'}"
