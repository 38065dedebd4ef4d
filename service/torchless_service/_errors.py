"""The server's own errors, and the one table from errors to HTTP statuses."""

import errno

import torchless

_TRANSIENT_ERRNOS = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EROFS, errno.ESTALE)


class UnauthorizedError(torchless.Error):
    code = "AccessFailed"


class ForbiddenError(torchless.Error):
    code = "AccessFailed"


class StalledError(torchless.Error):
    code = "Timeout"


class AlreadyExistsError(torchless.Error):
    code = "AlreadyExists"


class BodyTooLargeError(torchless.Error):
    code = "RequestTooLarge"


class DisconnectedError(torchless.Error):
    """The client has disconnected, so this error reaches only the log and the metrics."""

    code = "Cancelled"


class BusyError(torchless.Error):
    """The same request may succeed later."""

    code = "OutOfResources"


class DeadlineError(torchless.Error):
    code = "DeadlineExceeded"


_STATUSES: list[tuple[type[torchless.Error], int]] = [
    (torchless.InvalidArgumentError, 400),
    (UnauthorizedError, 401),
    (ForbiddenError, 403),
    (torchless.NotFoundError, 404),
    (StalledError, 408),
    (torchless.InvalidStateError, 409),
    (AlreadyExistsError, 412),
    (BodyTooLargeError, 413),
    (torchless.TooLargeError, 413),
    (torchless.LoadError, 422),
    (DisconnectedError, 499),
    (BusyError, 503),
    (DeadlineError, 504),
]


def is_out_of_memory(error: torchless.Error) -> bool:
    """Whether the machine ran out, as against a program that is past the server's limit."""
    return error.code == torchless.TooLargeError.code and not isinstance(error, torchless.TooLargeError)


def is_transient(error: Exception) -> bool:
    """Whether a load that failed so may succeed later, from the same files."""
    if isinstance(error, OSError):
        return error.errno in _TRANSIENT_ERRNOS
    return isinstance(error, torchless.Error) and (error.code == "OutOfResources" or is_out_of_memory(error))


def status_of(error: torchless.Error) -> int:
    # Both of these may be LoadErrors, which are otherwise the file's fault.
    if error.code == "Internal":
        return 500
    if error.is_temporary or is_out_of_memory(error):
        return 503
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)


def drop_frames(error: BaseException | None) -> None:
    """Clears the tracebacks of a handled error, whose frames would keep a request's body until the next collection."""
    while error is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
