"""The one table from errors to HTTP statuses."""

import torchless


class ForbiddenError(torchless.Error):
    code = "AccessFailed"


class BusyError(torchless.Error):
    """The same request may succeed later."""

    code = "OutOfResources"


_STATUSES: list[tuple[type[torchless.Error], int]] = [
    (torchless.InvalidArgumentError, 400),
    (ForbiddenError, 403),
    (torchless.NotFoundError, 404),
    (torchless.InvalidStateError, 409),
    (torchless.LoadError, 422),
    (BusyError, 503),
]


def status_of(error: torchless.Error) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
