"""`streampack index` pins raw files where they lie."""

import os
from argparse import Namespace
from contextlib import suppress

import msgspec

from streampack.cli.arguments import given_settings
from streampack.cli.terminal import report
from streampack.config import Reading
from streampack.config.convert import convert
from streampack.core import naming
from streampack.corpus.index import Index, listing_of
from streampack.corpus.inputs import search_for
from streampack.errors import ConfigError, NoSuchSplit
from streampack.storage import Store


def run(arguments: Namespace) -> None:
    reading = convert(given_settings(arguments, ("format", "dtype", "subset", "split", "storage_options")), Reading)
    store = Store(arguments.output, reading.storage_options, reading.timeout_seconds, reading.retry_seconds)
    path = store.path(arguments.output)
    folder = os.path.dirname(path) if store.is_local else None
    found = search_for(arguments.inputs, reading)
    if any(one.file and one.file.path == path for one in found.inputs):
        raise ConfigError(f"{store.name(path)} is one of the files to index: choose another --output")
    splits = {naming.usual_split(reading.split): listing_of(found, folder)}
    if found.is_own_split and reading.split == naming.TRAIN:
        for split in (naming.VALIDATION, naming.TEST):
            with suppress(NoSuchSplit):
                held_out = search_for(arguments.inputs, msgspec.structs.replace(reading, split=split), quietly=True)
                splits[split] = listing_of(held_out, folder)
    store.write(path, msgspec.json.encode(Index(splits=splits, subset=reading.subset)))
    files = [entry for listing in splits.values() for entry in listing.files]
    report({"files": len(files), "bytes": sum(entry.size for entry in files)}, arguments.json)
