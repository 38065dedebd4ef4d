"""What is known of a call once it has ended. The metrics, the log and the traces are all made from this."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchless_service._host.series import Series

STAGES = ("queue", "decode", "run", "encode")
QUEUE, DECODE, RUN, ENCODE = range(len(STAGES))
GENERATE = "generate"


class CallReport(NamedTuple):
    series: Series
    method: str
    """A method's name, a task's, or "handler"."""
    start: float
    """By `time.perf_counter`."""
    seconds: Sequence[float]
    """The time in each of STAGES."""
    decoded_first: bool
    """Whether it was decoded before it joined a queue."""
    succeeded: bool
    batch_size: int
    counts_batch: bool
    """A batch is counted once, by the first of its calls."""

    def is_slower_than(self, limit_s: float) -> bool:
        """A generation runs for as long as its answer is, so only what comes before that counts."""
        excused_s = self.seconds[RUN] if self.method == GENERATE else 0
        return sum(self.seconds) - excused_s > limit_s


class Failure(NamedTuple):
    code: str
    message: str


class RequestReport(NamedTuple):
    """A request that has been answered, over either transport."""

    id: str
    client: str | None
    method: str
    """HTTP's method, or "gRPC"."""
    path: str
    headers: Mapping[bytes, bytes]
    status: int
    """For gRPC, the status that HTTP would have had."""
    start: float
    failure: Failure | None
    calls: Sequence[CallReport]

    def header(self, name: str) -> str:
        return self.headers.get(name.encode(), b"").decode("latin-1")
