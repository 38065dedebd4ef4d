"""Runs PyTorch's exported programs on onnxruntime, without PyTorch."""

import os as _os
import sys as _sys

if _sys.platform == "win32":
    raise ImportError("torchless does not run on Windows; use WSL, or its container image")

# onnxruntime's official wheels upload telemetry unless this is set before their first import. Children inherit it.
_os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from torchless._api.compilers import Compiler
from torchless._api.decoder import Cache, Decoder, Feed
from torchless._api.loading import companions, inspect, load
from torchless._api.metadata import MethodMeta
from torchless._api.method import Method
from torchless._api.module import Module
from torchless._core.errors import (
    Error,
    InvalidArgumentError,
    InvalidStateError,
    LoadError,
    NotFoundError,
    TooLargeError,
)
from torchless._core.machine import available_cpus, available_memory, available_providers
from torchless._core.plugins import import_plugin, operator, ops
from torchless._core.signature import Bundle, Value
from torchless._engine.arena import Arena
from torchless._engine.crowds import share_cpus
from torchless._engine.residency import Memory
from torchless._engine.stepper import Step
from torchless._engine.stop import Stop
from torchless._engine.target import share_threads

__all__ = [
    "Arena",
    "Bundle",
    "Cache",
    "Compiler",
    "Decoder",
    "Error",
    "Feed",
    "InvalidArgumentError",
    "InvalidStateError",
    "LoadError",
    "Memory",
    "Method",
    "MethodMeta",
    "Module",
    "NotFoundError",
    "Step",
    "Stop",
    "TooLargeError",
    "Value",
    "available_cpus",
    "available_memory",
    "available_providers",
    "companions",
    "import_plugin",
    "inspect",
    "load",
    "operator",
    "ops",
    "share_cpus",
    "share_threads",
]
