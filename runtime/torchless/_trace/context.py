"""The builder that tensor operations write to, so that lowerings need not pass it around."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchless._trace.builder import Builder

BUILDER: ContextVar[Builder] = ContextVar("builder")
current = BUILDER.get
