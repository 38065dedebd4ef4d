"""Stopping a call from another thread."""

import onnxruntime


class Stop:
    """Give it to a call, and `set` it from any thread. The call then ends before its next operator."""

    def __init__(self) -> None:
        self._options = onnxruntime.RunOptions()

    def set(self) -> None:
        self._options.terminate = True

    def is_set(self) -> bool:
        return bool(self._options.terminate)
