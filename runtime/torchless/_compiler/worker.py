"""The child process of a `Compiler`: runs jobs until its parent closes the connection."""

import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from torchless._compiler import build
from torchless._errors import Error


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent ends us
    with suppress(EOFError, ConnectionError):
        while True:
            job, arguments = connection.recv()
            try:
                outcome = getattr(build, job)(*arguments)
            except (Error, OSError) as error:
                outcome = error
            except Exception as error:
                traceback.print_exc()
                outcome = Error(f"the compiler failed with {type(error).__name__}: {error}")
            connection.send(outcome)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
