"""Log records as lines of JSON or of text. A thread writes them, so a slow reader of the log stalls no request."""

import atexit
import json
import logging
import os
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_BACKLOG = 10_000
_log = logging.getLogger("torchless")


def log(message: str, level: int = logging.INFO, error: BaseException | None = None, **fields: object) -> None:
    """`message` is fixed text. Whatever came from a user goes in `fields`, where it is quoted."""
    _log.log(level, message, exc_info=error, extra={"fields": fields})


def log_config(log_format: str | None) -> dict[str, Any]:
    """The argument of `logging.config.dictConfig`. By default, a terminal gets text and anything else gets JSON."""
    as_json = log_format == "json" if log_format else not sys.stderr.isatty()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"lines": {"()": _BackgroundHandler, "as_json": as_json}},
        "root": {"handlers": ["lines"]},
        "loggers": {"torchless": {"level": "INFO"}, "uvicorn": {"level": "INFO"}},
    }


def flush() -> None:
    for handler in logging.root.handlers:
        handler.flush()


class _BackgroundHandler(logging.Handler):
    """Writes to standard error from a thread, and drops lines once `_BACKLOG` of them are waiting."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write, name="log", daemon=True).start()
        atexit.register(self.flush)

    def emit(self, record: logging.LogRecord) -> None:
        line = _json_line(record) if self._as_json else _text_line(record)
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def flush(self) -> None:
        written = threading.Event()
        with suppress(queue.Full):
            self._lines.put_nowait(written)
            written.wait(0.5)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
            else:
                with suppress(OSError):  # not through sys.stderr, whose lock a blocked write would hold at exit
                    os.write(2, f"{line}\n".encode(errors="backslashreplace"))


def _json_line(record: logging.LogRecord) -> str:
    content = {
        "time": _timestamp(record),
        "level": record.levelname.lower(),
        "pid": record.process,
        "message": record.getMessage().strip(),
        **getattr(record, "fields", {}),
    }
    if record.exc_info:
        content["traceback"] = logging.Formatter().formatException(record.exc_info)
    return json.dumps(content, default=str)


def _text_line(record: logging.LogRecord) -> str:
    pairs = [f"{key}={json.dumps(value, default=str)}" for key, value in getattr(record, "fields", {}).items()]
    line = " ".join([_timestamp(record), f"{record.levelname:7}", record.getMessage().strip(), *pairs])
    if record.exc_info:
        line += "\n" + logging.Formatter().formatException(record.exc_info)
    return line


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
