"""Fingerprint what fixes a source's documents, as a state or a manifest keeps it."""

from msgspec.structs import replace

from streampack.config import Reading
from streampack.config.schema import Conditions
from streampack.core import fingerprints, keyed
from streampack.corpus.documents import Documents
from streampack.corpus.units import Units
from streampack.formats import FileFormat
from streampack.storage import Reader

MOST_CHECKSUM_BYTES = 256 << 20  # that construction reads for this, over all sources
_PROBED_RECORDS = 16


def parsing(reading: Reading) -> tuple[object, ...]:
    """Give the settings that decide where a file's records are."""
    # These count only where they change what is read, so that a state from before them still fits.
    columns = [reading.columns] if isinstance(reading.columns, list) else []
    escape = [reading.escape] if reading.escape not in (None, '"') else []
    return reading.document, reading.encoding, reading.separator, *columns, *escape


def _parsing_by_cards(units: Units, reading: Reading) -> list[str]:
    """List what cards have changed of those settings. A separator is left out, since the header tells the same."""
    readings = [one.reading for one in units.inputs if isinstance(one, FileFormat) and one.declared]
    changed = {repr(parsing(replace(own, separator=reading.separator))) for own in readings}
    return sorted(changed - {repr(parsing(reading))})


def conditions_identity(where: Conditions | None) -> object:
    return [
        (field, name, sorted(map(repr, operand)) if name in ("in", "not in") else repr(operand))
        for field, name, operand in where or []
    ]


def reading_fingerprint(units: Units, reading: Reading) -> dict[str, str]:
    where = conditions_identity(reading.where)
    return {
        fingerprints.DATA: units.fingerprint,
        fingerprints.PARSING: keyed.digest((reading.text_field, *parsing(reading), *_parsing_by_cards(units, reading)))[
            :8
        ],
        fingerprints.FILTERS: keyed.digest(where, reading.transform is not None)[:8],
        fingerprints.SHARE: keyed.digest([float(edge) for edge in units.interval])[:8],
    }


def closer_look(documents: Documents, most_bytes: float, has_exclusions: bool, reader: Reader) -> dict[str, str]:
    """Fingerprint what sizes and samples would miss: an edit that keeps a file's size, and another transform.

    A file that a phase excludes may well have been damaged since, or be gone.
    """
    inputs = documents.units.inputs
    sizes = [item.checksum_bytes for item in inputs]
    content = transform = ""
    if None not in sizes and not has_exclusions and sum(filter(None, sizes)) <= most_bytes:
        content = keyed.digest([item.checksum(reader) for item in inputs])[:8]
    if documents.reading.transform and (first := documents.first_documents(_PROBED_RECORDS, reader)):
        transform = keyed.digest([document and bytes(document) for document in first])[:8]
    return {fingerprints.CONTENT: content, fingerprints.TRANSFORM: transform}
