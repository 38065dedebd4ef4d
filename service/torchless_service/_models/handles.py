"""The lifecycle of a handle."""

from dataclasses import dataclass
from enum import Enum, auto

from torchless_service._models.loaded import LoadedModule


class State(Enum):
    """A handle that is being replaced stays READY, since its old module serves until the new one has loaded."""

    LOADING = auto()
    """It was named at start or found in the state directory, and its first load has not ended."""
    READY = auto()
    RETRYING = auto()
    """It is stored, and its load failed for a reason that may pass, such as a lack of memory."""
    FAILED = auto()
    """It is stored or in a model repository, and cannot be loaded. It stays so until it is replaced or deleted."""
    UNLOADED = auto()
    """It has been deleted, or never existed."""


@dataclass(frozen=True)
class Status:
    state: State
    loaded: LoadedModule | None = None
    """The handle's module, if it is READY."""
    reason: str = ""
    """Why the load failed, if it is RETRYING or FAILED."""
    retry_at: float = 0.0
    retry_delay_s: float = 0.0
