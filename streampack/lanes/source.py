"""An opened source holds its settings and its documents."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from streampack.config import SourceConfig
from streampack.core import fingerprints, keyed
from streampack.corpus import Documents, Units, find_inputs
from streampack.corpus.filters import Filters
from streampack.corpus.fingerprint import closer_look, reading_fingerprint
from streampack.corpus.index import refuse_changed
from streampack.corpus.splits import split_interval
from streampack.errors import ConfigError
from streampack.formats import Format
from streampack.formats.base import Vocabulary
from streampack.formats.memory import SYNTHETIC, Synthetic
from streampack.formats.shard import Shard
from streampack.lanes.recipe import Recipe
from streampack.storage import Reader
from streampack.tokenize.base import usual_roles


@dataclass
class Source:
    """A source is one corpus of a stream, with its documents and the recipe by which they become rows."""

    name: str
    config: SourceConfig
    recipe: Recipe
    documents: Documents
    fingerprint: dict[str, str]

    @classmethod
    def open(
        cls,
        name: str,
        config: SourceConfig,
        recipe: Recipe,
        in_order: bool,
        checksum_bytes: float,
        later: Filters,
        reader: Reader,
    ) -> Source:
        """Find a source's files and fingerprint them: whole if they have at most `checksum_bytes`, else by samples."""
        path, objective, tokenizer = config.path, recipe.objective, recipe.tokenizer
        if isinstance(path, str) and path.startswith(SYNTHETIC):
            path = Synthetic(path, np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.controls.values())))
        if isinstance(path, Format):
            inputs, interval = [path], split_interval(config, is_own_split=False, is_saved=False)
        else:
            inputs, interval = find_inputs(path, config)
        if not inputs:
            raise ConfigError(f"source {name!r} holds no documents")
        for one in inputs if later.exclude else ():
            one.is_excluded = later.excludes(one.name)
        refuse_changed(inputs)
        for one in inputs:
            one.check_tokenizer(tokenizer.digest)
        units = Units(inputs, interval, in_order, reader)
        to_document = partial(objective.document, tokenizer=tokenizer)
        fields = objective.fields(config.text_field)
        documents = Documents(
            units=units,
            reading=config,
            fields=fields,
            is_text=objective.reads_text_only,
            to_document=to_document,
            to_documents=partial(objective.plain_documents, tokenizer=tokenizer),
            drops_filled_nulls=objective.drops_filled_nulls,
            vocabulary=_vocabulary(recipe),
            filtered_later=tuple(field for field, _, _ in later.where),
        )
        fingerprint = reading_fingerprint(units, config) | closer_look(
            documents, checksum_bytes, bool(later.exclude), reader
        )
        if recipe.keeps_special_tokens:  # in a part that even the oldest states have
            fingerprint[fingerprints.PARSING] = keyed.digest(fingerprint[fingerprints.PARSING], "keep")[:8]
        is_own = config.packing or config.objective
        fingerprint[fingerprints.RECIPE] = keyed.digest(recipe.fingerprint)[:8] if is_own else "-"
        return cls(name, config, recipe, documents, fingerprint)

    @property
    def units(self) -> Units:
        return self.documents.units

    @cached_property
    def opens_unread(self) -> bool:
        """This is true for remote shards and remote files of an index, which no rank reads until its lanes do."""
        return all(one.is_remote and (one.pin is not None or isinstance(one, Shard)) for one in self.units.inputs)

    @property
    def extent(self) -> tuple[int, int]:
        """The source has this many files and bytes, by which an error can say how two corpora differ."""
        inputs = self.units.inputs
        return len(inputs), sum(one.file.size if one.file else one.text_bytes for one in inputs)

    @property
    def description(self) -> str:
        first, *others = self.units.inputs
        return first.name + (f" and {len(others):,} more files" if others else "")


def _vocabulary(recipe: Recipe) -> Vocabulary:
    roles, spec = recipe.tokenizer.roles, recipe.spec
    bos = roles.get("bos") if spec.bos is None else spec.bos
    eos = roles.get("eos") if spec.eos is None else spec.eos
    usual = usual_roles(recipe.tokenizer.controls)
    return Vocabulary(
        recipe.tokenizer.size,
        bos,
        eos,
        adds_eos=spec.eos is not None,
        adds_bos=spec.bos is not None,
        controls=tuple(recipe.tokenizer.controls.values()),
        usual_bos=usual.get("bos"),
        usual_eos=usual.get("eos") if eos == roles.get("eos") else None,  # the user's own choice stands
    )
