"""What a client is told of any exception, over either transport."""

import errno
import logging

import torchless
from torchless_service._errors import status_of
from torchless_service._host.logs import log
from torchless_service._host.reports import Failure


def failure_of(error: Exception, request_id: str) -> tuple[int, Failure]:
    """Returns HTTP's status, and the code and message. An error that is a bug is logged, and not described."""
    match error:
        case torchless.Error():
            return status_of(error), Failure(error.code, str(error))
        case OSError(errno=errno.EMFILE | errno.ENFILE | errno.ENOSPC | errno.EDQUOT | errno.EROFS):
            return 503, Failure("OutOfResources", f"the server cannot open or write a file: {error.strerror}")
        case MemoryError():
            return 503, Failure("MemoryAllocationFailed", "the server is out of memory")
        case _:
            log("Internal error", logging.ERROR, error, request_id=request_id)
            return 500, Failure("Internal", "internal error; the log has the details under this X-Request-ID")
