"""A source, opened: its settings and its documents."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from streampack.config import SourceConfig
from streampack.corpus import Documents, Units, find_inputs
from streampack.corpus.documents import reading_fingerprint
from streampack.corpus.units import split_interval
from streampack.errors import ConfigError
from streampack.formats import Format
from streampack.formats.memory import Synthetic
from streampack.recipe import Recipe
from streampack.storage import Reader


@dataclass
class Source:
    name: str
    config: SourceConfig
    documents: Documents

    @classmethod
    def open(cls, name: str, config: SourceConfig, recipe: Recipe, in_order: bool, reader: Reader) -> "Source":
        path, objective, tokenizer = config.path, recipe.objective, recipe.tokenizer
        inputs: list[Format]
        if isinstance(path, str) and path.startswith("synthetic://"):
            path = Synthetic(path, np.setdiff1d(np.arange(tokenizer.size), list(tokenizer.controls.values())))
        inputs, is_own_split = ([path], False) if isinstance(path, Format) else find_inputs(path, config)
        if not inputs:
            raise ConfigError(f"source {name!r} holds no documents")
        units = Units(inputs, split_interval(config, is_own_split), in_order, reader)
        to_document = partial(objective.document, text_field=config.text_field, tokenizer=tokenizer)
        fields = objective.fields(config.text_field)
        return cls(name, config, Documents(units, config, fields, objective.reads_text_only, to_document))

    @property
    def units(self) -> Units:
        return self.documents.units

    @property
    def description(self) -> str:
        first, *others = self.units.inputs
        return first.name + (f" and {len(others):,} more files" if others else "")

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return reading_fingerprint(self.units, self.config)
