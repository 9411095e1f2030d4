"""Read other people's WebDataset tars. A sample's `json` member gives its fields, and `txt` its text.

webdataset ends a key at the first dot, which would make one sample of `example.com.txt` and
`example.org.txt`. Here it ends at the last dot, and a member like `a.meta.json` then joins its `a`.
"""

import io
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from streampack.core import naming, records
from streampack.core.records import BadRecord, Record
from streampack.errors import DataError
from streampack.formats.base import Chunk, SequentialFormat, Wanted, chunked
from streampack.formats.compression import named_compression, without_compression
from streampack.formats.jsonl import parse_record
from streampack.formats.tar_members import members
from streampack.storage import ByteStream, Reader

log = logging.getLogger("streampack")

_TEXT_MEMBERS = ("txt", "text", "cls")
_NOTE_MEMBERS = {"txt", "text", "md", "rst", "cff", "html", "pdf"}
_LARGEST_FAMILY = 64
_NAMED_MEMBERS = 5
_SPLIT_FOLDER = re.compile(rf"(?:\./)?((?:[^/]+/)??)({naming.SPLIT_WORD})/", re.IGNORECASE)  # at the top, or one below


@dataclass(slots=True)
class _Sample:
    key: str
    files: dict[str, bytes]  # by extension
    record: Record | BadRecord
    num_bytes: int
    has_content: bool


class _PassedOver:
    """This keeps track of the members of one tar that are in no sample."""

    def __init__(self) -> None:
        self.count = 0
        self.names: list[str] = []

    def add(self, name: str) -> None:
        self.count += 1
        if len(self.names) < _NAMED_MEMBERS:
            self.names.append(name)


class Tar(SequentialFormat):
    """A tar's record is a sample, which is made of the members that share a key."""

    extensions = ("tar", "tgz")
    stored_name = "Tar"
    _has_logged = False

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        import webdataset  # noqa: F401  it loads torch, which is slow enough to keep out of the first batch

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        from webdataset.tariterators import group_by_keys

        passed_over = _PassedOver()
        files = self._files(stream, reader, passed_over)
        if self.reading.split != naming.ALL:
            files = self._of_one_split(files)
        groups = group_by_keys(files, self._key_and_extension, handler=self._refuse)
        samples = (sample for family in self._families(groups) for sample in _joined(family))
        has_records = False
        for chunk in chunked((self._unless_note(sample, passed_over), sample.num_bytes) for sample in samples):
            has_records = has_records or any(record is not None for record in chunk.items)
            yield chunk
        self._report(passed_over, has_records)

    def _report(self, passed_over: _PassedOver, has_records: bool) -> None:
        count, names = passed_over.count, passed_over.names
        if count and not has_records:
            raise DataError(f"{self.name} holds no samples, only {names}; set `text_field` to their extension")
        if count and not self._has_logged:
            self._has_logged = True
            log.warning("%s: passing over %d members that are notes, hidden or no files: %s", self.name, count, names)

    def _refuse(self, error: Exception) -> bool:
        raise DataError(f"{self.name}: {str(error.args[0]).partition(' dict_keys')[0]}") from None

    def _files(self, stream: IO[bytes], reader: Reader, passed_over: _PassedOver) -> Iterator[dict[str, Any]]:
        linked: dict[str, bytes] | None = None
        for name, data, link in members(stream, self.name):
            if link is not None:
                linked = linked or self._linked_files(reader)
                if link not in linked:
                    raise OSError(f"{name} is a link to {link}, which is not in the tar")
                data = linked[link]
            if data is None or "." not in name.rpartition("/")[2] or _is_hidden(name, self.reading.text_field):
                passed_over.add(name)
            else:
                yield {"fname": name, "data": data, "__url__": ""}

    def _of_one_split(self, files: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Pass the members on, but stop at a `train` folder that lies beside one for evaluation."""
        seen: dict[str, set[str]] = defaultdict(set)  # the folders that name a split, by their parent
        for file in files:
            if found := _SPLIT_FOLDER.match(file["fname"]):
                parent, folder = found.groups()
                seen[parent].add(naming.usual_split(folder))
                if naming.TRAIN in seen[parent] and len(seen[parent]) > 1:
                    raise DataError(
                        f"{self.name} has folders for the splits {sorted(seen[parent])}, and all would be trained on. "
                        'Unpack it and give the folder, or set `split` to "all".'
                    )
            yield file

    def _linked_files(self, reader: Reader) -> dict[str, bytes]:
        """Fetch the data that the tar's links point to.

        That takes two more passes, since data comes before its link.
        """

        def read_again() -> IO[bytes]:
            return self.decompressed(ByteStream(reader, self.file, 0, self.file.size))

        targets = {member.link for member in members(read_again(), self.name)}
        linked, num_bytes = {}, 0
        for name, data, _ in members(read_again(), self.name):
            if name in targets and data is not None:
                linked[name] = data
                num_bytes += len(data)
            if num_bytes > records.MAX_DOCUMENT_BYTES:
                raise DataError(
                    f"{self.name} has hard links to over {records.MAX_DOCUMENT_BYTES >> 20} MB of files. "
                    "Pack it again with `tar --hard-dereference`."
                )
        return linked

    def _key_and_extension(self, name: str) -> tuple[str, str]:
        plain = without_compression(name)
        if "." not in plain.rpartition("/")[2]:
            plain = name
        ending = f".{self.reading.text_field}"  # which may hold dots, as `en.txt` does
        key = plain.removesuffix(ending) if plain.endswith(ending) else plain.rpartition(".")[0]
        return key, name[len(key) + 1 :]

    def _families(self, groups: Iterable[dict[str, Any]]) -> Iterator[list[_Sample]]:
        """Gather neighbours that may be one sample, such as `a.json`, `a.meta.json` and `a.txt`."""
        family: dict[str, _Sample] = {}
        for group in groups:
            key = group["__key__"]
            files = {extension: data for extension, data in group.items() if not extension.startswith("__")}
            if family and not _may_join(key, family):
                yield list(family.values())
                family = {}
            if key in family:
                if not files.keys().isdisjoint(family[key].files):
                    raise DataError(f"{self.name}: sample {key!r} has a duplicate member")
                files = family[key].files | files
            family[key] = self._sample(key, files)
        yield list(family.values())

    def _sample(self, key: str, files: dict[str, bytes]) -> _Sample:
        num_bytes = 0
        record: Record = {"__key__": key}
        try:
            for extension, data in files.items():
                extension, data = self._unpacked(extension, data)
                num_bytes += len(data)
                record = self._with_member(record, extension, data)
        except BadRecord as error:
            return _Sample(key, files, BadRecord(f"sample {key!r}: {error}"), num_bytes, False)
        if "txt" in record:
            record["text"] = record["txt"]
        return _Sample(key, files, record, num_bytes, records.has_content(record, self.reading.text_field))

    def _unpacked(self, extension: str, data: bytes) -> tuple[str, bytes]:
        if "." in extension and (compression := named_compression(extension)):
            extension = without_compression(extension)
            data = compression.open(io.BytesIO(data)).read(records.MAX_DOCUMENT_BYTES + 1)
        if len(data) > records.MAX_DOCUMENT_BYTES:
            raise records.too_large(self.name)
        return extension, data

    def _with_member(self, record: Record, extension: str, data: bytes) -> Record:
        if extension == "json":
            fields = parse_record(data)
            if isinstance(fields, BadRecord):
                raise fields
            return {**(fields or {}), **record, "json": fields}
        if extension in _TEXT_MEMBERS or extension == self.reading.text_field:
            record[extension] = records.decoded(data, self.reading.encoding).removeprefix("\ufeff")
        else:
            record[extension] = data
        return record

    def _unless_note(self, sample: _Sample, passed_over: _PassedOver) -> Record | BadRecord | None:
        """Give a sample's record, or None if it is only a note, so that later samples keep their positions."""
        if len(sample.files) > 1:
            return sample.record
        (extension,) = sample.files
        name = f"{sample.key.rpartition('/')[2]}.{extension}"
        if sample.has_content:
            is_note = extension in _NOTE_MEMBERS and naming.is_note(name)
        else:
            is_markdown = extension == "md" and not self.reading.transform
            is_note = is_markdown or naming.is_note(name) or naming.is_description(name)
        if not is_note:
            return sample.record
        passed_over.add(f"{sample.key}.{extension}")
        return None


def _is_hidden(name: str, text_field: str) -> bool:
    """Tell whether a member is hidden. webdataset keeps names that start with two underscores for itself."""
    base = name.rpartition("/")[2]
    is_reserved = base.startswith("__") and not base.endswith(f".{text_field}")  # but `__init__.py` may be a text
    return base.startswith(".") or is_reserved or (name.startswith("__") and "/" in name)


def _may_join(key: str, family: dict[str, _Sample]) -> bool:
    if len(family) >= _LARGEST_FAMILY or _up_to_first_dot(key) != _up_to_first_dot(next(iter(family))):
        return False
    main = next((sample.key for sample in family.values() if sample.has_content), key)
    return f"{key}.".startswith(f"{main}.") or main.startswith(f"{key}.")


def _up_to_first_dot(key: str) -> tuple[str, str]:
    folder, _, base = key.rpartition("/")
    return folder, base.partition(".")[0]


def _joined(family: list[_Sample]) -> Iterator[_Sample]:
    """Give each sample the others whose keys go on from its own, as `a.meta` does from `a`."""
    kept = []
    for sample in family:
        if main := next((other for other in family if _belongs_to(sample, other)), None):
            _add_to(main, sample)
        else:
            kept.append(sample)
    return iter(kept)


def _belongs_to(extra: _Sample, main: _Sample) -> bool:
    if not (main.has_content and extra.key.startswith(f"{main.key}.") and isinstance(extra.record, dict)):
        return False
    assert isinstance(main.record, dict)
    return not extra.has_content or ("txt" in main.record and "txt" not in extra.record)


def _add_to(main: _Sample, extra: _Sample) -> None:
    """Add members to a sample: `a.meta.json` becomes the field `meta`, and `a.small.jpg` the field `small.jpg`."""
    assert isinstance(main.record, dict) and isinstance(extra.record, dict)
    prefix = extra.key.removeprefix(f"{main.key}.")
    fields = extra.record.get("json")
    if fields is not None:
        main.record.setdefault(prefix, fields)
    for name, value in extra.record.items():
        if name not in ("__key__", "json", "text") and name not in (fields or ()):
            main.record.setdefault(f"{prefix}.{name}", value)
    main.num_bytes += extra.num_bytes
