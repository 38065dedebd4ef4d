"""Lists the public surface of both packages, one fact a line. It finds everything through public entry points.

After a release, store its surface: `python -m tests.surface > tests/released_surface.txt`.
"""

import enum
import importlib.metadata
import inspect
import re
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import torchless
import torchless_service

# Users are given instances of these classes, and never call their constructors.
MADE_BY_THE_LIBRARY = {"Method", "MethodMeta", "Module", "RemoteModule", "Step"}
UNDOCUMENTED_ROUTES = [
    ("GET", "/"),
    ("GET", "/console/main.js"),
    ("GET", "/docs"),
    ("GET", "/openapi.json"),
    ("GET", "/v2/"),
    ("HEAD", "/v2/health/live"),
    ("HEAD", "/v2/health/ready"),
]


def surface():
    with TestClient(torchless_service.create_app(["--demo"]), "http://127.0.0.1") as client:
        return {*python_names(), *commands(), *variables(), *routes(client), *metrics(client)}


def python_names():
    for package in (torchless, torchless_service):
        for name in package.__all__:
            path = f"python {package.__name__}.{name}"
            value = getattr(package, name)
            yield path
            if inspect.isclass(value):
                yield from class_members(path, value)
            elif inspect.isfunction(value):
                yield from arguments(path, value)


def class_members(path, cls):
    if cls.__name__ not in MADE_BY_THE_LIBRARY:
        yield from arguments(path, cls)
    if issubclass(cls, torchless.Error):
        yield f"{path} has the code {cls.code}"
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in torchless.__all__:
            yield f"{path} is a {base.__name__}"
    for base in cls.__mro__:
        if not base.__module__.startswith("torchless"):
            continue
        for name in {*vars(base), *inspect.get_annotations(base)}:
            if name.startswith("_") and name not in ("__enter__", "__exit__", "__call__"):
                continue
            yield f"{path}.{name}"
            member = getattr(cls, name, None)
            if inspect.isfunction(member) and not name.startswith("__"):
                yield from arguments(f"{path}.{name}", member)


def arguments(path, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{path} takes other keywords"
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{path} takes any number of arguments from position {position}"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{path} takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{path} has the default {parameter.name}={parameter.default!r}"
    yield f"{path} requires ({', '.join(required)})"


def commands():
    (entry_point,) = importlib.metadata.entry_points(group="console_scripts", name="torchless")
    main = entry_point.load()
    yield from flags("command torchless", main)
    for name, command in main.commands.items():
        yield from flags(f"command torchless {name}", command)


def flags(path, command):
    positional = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    required = [parameter.opts[0] for parameter in command.params if parameter.required]
    yield f"{path} requires ({', '.join(required)})"
    for parameter in command.params:
        for flag in parameter.opts:
            place = f"{path} {flag}"
            yield f"{place} takes {parameter.type.name}"
            if parameter in positional:
                yield f"{place} is at position {positional.index(parameter)}"
            if parameter.multiple or parameter.nargs == -1:
                yield f"{place} may be repeated"
            if parameter.envvar:
                yield f"{place} is also {parameter.envvar}"
            for choice in getattr(parameter.type, "choices", ()):
                yield f"{place} may be {choice}"
            if parameter.default is not None and not isinstance(parameter.default, enum.Enum):  # click's "unset"
                yield f"{place} has the default {parameter.default!r}"


def variables():
    """The environment variables that are read by name. Those that stand for flags are listed with the flags."""
    for package in (torchless, torchless_service):
        for file in Path(package.__file__).parent.rglob("*.py"):
            for name in re.findall(r'"(TORCHLESS_\w+)"', file.read_text()):
                yield f"variable {name}"


def routes(client):
    document = client.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from route(f"route {method.upper()} {path}", operation, document["components"]["schemas"])
    for method, path in UNDOCUMENTED_ROUTES:
        yield f"route {method} {path} answers {client.request(method, path).status_code}"


def route(path, operation, schemas):
    parameters = operation.get("parameters", ())
    required = sorted(parameter["name"] for parameter in parameters if parameter["required"])
    yield f"{path} requires ({', '.join(required)})"
    for parameter in parameters:
        yield f"{path} takes {parameter['name']} in the {parameter['in']}"
        if "default" in parameter["schema"]:
            yield f"{path} has the default {parameter['name']}={parameter['schema']['default']!r}"
    yield from body(f"{path} takes", operation.get("requestBody", {}), schemas)
    for status, response in operation["responses"].items():
        if status.startswith("2"):
            yield f"{path} answers {status}"
            yield from body(f"{path} answers", response, schemas)


def body(path, description, schemas):
    for media_type, content in description.get("content", {}).items():
        schema = content["schema"]
        if "$ref" in schema:
            schema = schemas[schema["$ref"].rpartition("/")[2]]
        yield f"{path} {media_type}"
        for key in schema.get("properties", ()):
            yield f"{path} {media_type} with {key}"


def metrics(client):
    """A metric with labels appears only once it has counted something, so this makes a call and an error first."""
    example = client.get("/v1/modules/digits/methods/forward/example_inputs").json()
    client.post("/v1/modules/digits/forward", json=example)
    client.get("/v1/modules/absent")
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            yield f"metric {sample.name} is of a {family.type}"
            for label in sample.labels:
                yield f"metric {sample.name} has the label {label}"


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
