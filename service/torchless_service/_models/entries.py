"""What has been asked of one handle: its versions' records, and its traffic. The state directory keeps this."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Self

import msgspec

import torchless
from torchless_service._models.records import Record

_Number = Annotated[int, msgspec.Meta(ge=0)]
_Percentage = Annotated[float, msgspec.Meta(ge=0, le=100)]


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    handle: str
    versions: dict[_Number, Record] = {}
    """Each takes the place of the version with its number that was named at start."""
    traffic: dict[_Number, _Percentage] = {}
    overrides: bool = False
    """Whether the other versions that were named at start are left out too."""

    @property
    def is_empty(self) -> bool:
        return not (self.versions or self.traffic or self.overrides)

    def follows_files(self, number: int) -> bool:
        """Whether the version is a repository's to decide, as it is until a request replaces or deletes it."""
        record = self.versions.get(number)
        return not self.overrides and (record is None or record.kind in ("named", "gone"))

    def with_versions(self, records: Mapping[int, Record | None]) -> Self:
        """None takes a version's record away."""
        versions = {number: record for number, record in {**self.versions, **records}.items() if record}
        return msgspec.structs.replace(self, versions=versions)

    def with_traffic(self, traffic: Mapping[int, float]) -> Self:
        return msgspec.structs.replace(self, traffic=dict(traffic))

    def marker(self, kind: str) -> Record:
        """A record that has no files."""
        return msgspec.convert({"handle": self.handle, "version": secrets.token_hex(16), "kind": kind}, Record)

    @classmethod
    def decode(cls, text: bytes) -> Self:
        try:
            fields = msgspec.json.decode(text, type=dict[str, object])
            if "versions" in fields:
                entry = msgspec.json.decode(text, type=cls)
            else:
                entry = cls._of_lone_record(msgspec.convert(fields, Record))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise torchless.LoadError(f"its record is damaged ({error})", "InvalidProgram") from error
        if any(record.kind == "stored" and not record.files for record in entry.versions.values()):
            raise torchless.LoadError("its record names no file", "InvalidProgram")
        return entry

    def encode(self) -> bytes:
        """A handle with no versions is written as a lone record, which is all that release 0.1.0 reads."""
        record = self._lone_record()
        if record:
            fields = record.fields()
        else:
            versions = {number: record.fields() for number, record in sorted(self.versions.items())}
            fields = msgspec.structs.asdict(self) | {"versions": versions}
        return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"

    @classmethod
    def _of_lone_record(cls, record: Record) -> Self:
        versions = {} if record.kind == "deleted" else {1: record}
        return cls(record.handle, versions, overrides=record.kind != "named")

    def _lone_record(self) -> Record | None:
        if self.traffic:
            return None
        if not self.versions:
            return self.marker("deleted") if self.overrides else None
        kinds = {number: record.kind for number, record in self.versions.items()}
        return self.versions[1] if kinds == {1: "stored" if self.overrides else "named"} else None
