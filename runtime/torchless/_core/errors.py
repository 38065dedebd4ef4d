"""What can go wrong, by what the caller can do about it. Codes are ExecuTorch's names where one fits."""

import logging
from collections.abc import Sequence

import msgspec

log = logging.getLogger("torchless")


class Error(Exception):
    """The root of every error that torchless raises."""

    code = "Internal"
    is_temporary = False
    """The machine is short of something, such as room in the cache, and the same request may succeed later."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class InvalidArgumentError(Error):
    """The call was wrong, and nothing was changed."""

    code = "InvalidArgument"


class NotFoundError(Error):
    """No such file, model, method or attribute."""

    code = "NotFound"


class InvalidStateError(Error):
    """The call is fine, but not at this moment."""

    code = "InvalidState"


class LoadError(Error):
    """The program cannot be loaded."""


class InvalidProgramError(LoadError):
    """The file is damaged, or is not a program."""

    code = "InvalidProgram"


class TooLargeError(LoadError):
    """The program needs more memory than it is allowed."""

    code = "MemoryAllocationFailed"


class OutOfMemoryError(LoadError):
    """The machine has too little memory, for now. It is a LoadError for the same reason as InternalError is."""

    code = "MemoryAllocationFailed"


class UnavailableError(LoadError):
    """The cache cannot be written, or a file cannot be opened. It is a LoadError for the same reason."""

    code = "OutOfResources"
    is_temporary = True


def unavailable(cause: OSError) -> UnavailableError:
    return UnavailableError(f"{cause}; if it is the cache that is full or unusable, set TORCHLESS_CACHE_DIR")


class InternalError(LoadError):
    """A bug in torchless. Calls raise it too, but it is a LoadError, since callers of `load` catch that."""


def internal_error(doing: str, cause: Exception, reason: str | None = None) -> InternalError:
    """Logs the traceback here, since the error may be sent to another process, or end as one line of a report."""
    log.error("Internal error", exc_info=cause)
    detail = f"{type(cause).__name__}: {reason or str(cause)[:200]}"
    return InternalError(
        f"internal error while {doing} ({detail}); this is a bug in torchless, and the log has its traceback"
    )


def unforeseen(doing: str, cause: Exception) -> Error:
    """For an exception that is none of ours. Bad files and inputs are found by checks, so it is not the caller's."""
    if isinstance(cause, MemoryError):
        return OutOfMemoryError(f"there was not enough memory while {doing}")
    if isinstance(cause, OSError):
        return unavailable(cause)
    return internal_error(doing, cause)


class Missing(msgspec.Struct, frozen=True, order=True):
    """One thing that stands between a program and running it."""

    kind: str
    """`operator`, `delegate`, `data` or `feature`."""
    name: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + (f" ({self.reason})" if self.reason else "")


class UnsupportedError(LoadError):
    """The program is sound, but needs something that is not here. `missing` lists all of it."""

    code = "NotSupported"
    missing: tuple[Missing, ...] = ()


_DEFINE_OPERATORS = (
    "Define each operator from others with @torchless.operator in a plug-in, and name that with --plugin or "
    "load(plugins=); or write that part of the model without it"
)


def refusal(missing: Sequence[Missing]) -> UnsupportedError:
    """The error that names everything in `missing` at once."""
    kinds = {item.kind for item in missing}
    codes = {"operator": "OperatorMissing", "delegate": "NotFound", "data": "InvalidExternalData"}
    code = next((code for kind, code in codes.items() if kind in kinds), None)
    message = "cannot run this program; missing: " + "; ".join(map(str, missing))
    if any(item.kind == "operator" and not item.reason for item in missing):
        message += f". {_DEFINE_OPERATORS}"
    error = UnsupportedError(message, code)
    error.missing = tuple(missing)
    return error
