"""The errors and warnings that exportslim raises on purpose."""

import re
from collections.abc import Iterator

# Native code has no error type for this, so torch's allocator, C++ and the loader are known by their words.
_NO_MEMORY = re.compile(
    r"(?i)(can't|cannot|could not) allocate|not enough memory|bad_alloc|allocation failed|failed to map seg"
)


class ExportslimError(Exception):
    """The base of every error below."""


class InputError(ExportslimError, ValueError):
    """The program, file or option cannot be used. The message names the cause and the fix."""


class PassError(ExportslimError):
    """A bug in exportslim. The message names the pass or the stage, and the node."""


class LoweringError(ExportslimError):
    """ExecuTorch failed to lower the program. The message names the node; the cause is ExecuTorch's error."""


class QuantizationError(ExportslimError):
    """A named scheme exceeds ``max_error``, or changes no layer. The message names the layers at fault."""


class VerificationError(ExportslimError, AssertionError):
    """Two programs behave differently. The message names what differs."""


class LoweringWarning(UserWarning):
    """The file was written, but may not load, take every input or run fast. The message says what to do."""


class ExportWarning(UserWarning):
    """The folder was written, but lacks something or is less sure than usual. The message says what to do."""


def summary_of(error: BaseException) -> str:
    """Someone else's error in one line, to quote in one of ours."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}".rstrip(":. ")


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then each that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, which is no fault of the file or the program that was being handled."""
    return any(
        isinstance(cause, MemoryError)
        or (not isinstance(cause, ExportslimError) and _NO_MEMORY.search(str(cause)))
        for cause in causes_of(error)
    )
