"""Which versions a handle has, and where each is loaded from, given its entry and the programs named at start."""

from collections.abc import Collection
from typing import NamedTuple

from torchless_service._host.settings import Settings, Source
from torchless_service._models.entries import Entry
from torchless_service._models.records import Record

AT_START = "start"


class Origin(NamedTuple):
    id: str
    """It changes whenever the version is to be loaded afresh, and is the same in every process."""
    place: Record | Source | None
    """A copy in the state directory, or a program named at start. There is none if the entry cannot be read."""


class Origins:
    """Thread-safe."""

    def __init__(self, settings: Settings, earlier_records: Collection[str]) -> None:
        """`earlier_records` has the ids of the records that were written before the programs were named."""
        self._settings = settings
        self._earlier_records = earlier_records

    def of(self, entry: Entry) -> dict[int, Origin]:
        """By version, in ascending order."""
        named = {} if entry.overrides else self._settings.programs.get(entry.handle, {})
        origins: dict[int, Origin | None] = {number: Origin(AT_START, source) for number, source in named.items()}
        for number, record in entry.versions.items():
            is_out_of_date = record.kind in ("named", "gone") and record.id in self._earlier_records
            if not is_out_of_date:
                origins[number] = self._of_record(record, named.get(number))
        return {number: origin for number, origin in sorted(origins.items()) if origin}

    def _of_record(self, record: Record, named: Source | None) -> Origin | None:
        if record.kind in ("deleted", "gone"):
            return None
        is_from_repository = named.is_optional if named else bool(self._settings.model_repositories)
        if record.kind == "stored" or is_from_repository:
            return Origin(record.id, record)
        if named is None:
            return None
        # Workers all serve the copy that a reload stored. A replica has a command line of its own, and rereads that.
        return Origin(record.id, record if self._settings.workers > 1 and record.files else named)
