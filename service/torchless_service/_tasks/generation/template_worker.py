"""The process in which a chat template runs. It reads a line of JSON for each chat, and answers with one.

A template is an untrusted program. Jinja's sandbox keeps it from Python's internals, but one expression can still take
all of a machine's memory or time, even while it is compiled. Only the limits of a process hold for every expression.
This file runs as a script, and imports nothing of the server.
"""

import functools
import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_MAX_MESSAGE = 400


class _RefusedError(Exception):
    """The template has called `raise_exception`, as it does for a chat that its model does not take."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: object) -> NoReturn:
    raise _RefusedError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, and transformers' does neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(template: jinja2.Template, variables: dict[str, Any], max_characters: int) -> str:
    """Stops as soon as the text is longer than `max_characters`."""
    pieces = []
    length = 0
    for piece in template.generate(variables):
        pieces.append(piece[: max_characters + 1 - length])
        length += len(piece)
        if length > max_characters:
            break
    return "".join(pieces)


def _answer(source: str, line: bytes) -> dict[str, str]:
    try:
        template = _compiled(source)
        job = json.loads(line)
        return {"text": _render(template, **job) if job else ""}
    except _RefusedError as error:
        return {"refusal": str(error)[:_MAX_MESSAGE]}
    except MemoryError:
        return {"failure": "it needs too much memory"}
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE]}"}


def main(max_bytes: int, max_cpu_s: float) -> None:
    """The first line is the template. An empty job only compiles it."""
    with suppress(ValueError):  # the limit is lower already, or this is macOS, which has none
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    source = json.loads(sys.stdin.buffer.readline())
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # its signal ends the process, even inside a call to C
        print(json.dumps(_answer(source, line)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
