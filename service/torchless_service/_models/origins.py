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
        if not entry.overrides:
            origins = self._still_wanted(entry, has_no_other=not any(origins.values())) | origins
        return {number: origin for number, origin in sorted(origins.items()) if origin}

    def _still_wanted(self, entry: Entry, has_no_other: bool) -> dict[int, Origin | None]:
        """Versions that a start would not choose by itself: those with traffic, and a policy's rollback."""
        unselected = self._settings.unselected.get(entry.handle, {})
        read_before = {number: record for number, record in entry.versions.items() if record.kind == "named"}
        wanted = {number for number, share in entry.traffic.items() if share}
        if has_no_other:
            wanted |= read_before.keys() & unselected.keys()
        origins: dict[int, Origin | None] = {}
        for number in wanted:
            if number in unselected:
                origins[number] = Origin(AT_START, unselected[number])
            elif number in read_before and read_before[number].files and entry.handle in self._settings.programs:
                origins[number] = Origin(read_before[number].id, read_before[number])
        return origins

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
