"""This is the schema of the settings. Every default stands here, or with its packing or objective."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, cast

import msgspec

from streampack.config.conditions import Conditions as Conditions
from streampack.config.convert import convert, convert_mode
from streampack.config.plain import given, plain
from streampack.core import naming
from streampack.custom import CustomFormat, CustomObjective
from streampack.errors import ConfigError, NoSuchSplit
from streampack.objectives import AnyObjective, Causal, Objective
from streampack.objectives.custom import Custom
from streampack.packing import AnyPacking, Concat
from streampack.packing.base import Positive

Natural = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
Weight = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Dtype = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]
RowOrder = Literal["stream", "shuffled", "balanced"]

LONE_SOURCE = "default"  # the name of a source that is not part of a mix
MAX_SEQ_LEN = 1 << 24
MAX_GLOBAL_BATCH_SIZE = 1 << 20


class Reading(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """These settings say how records are read. In a mix, each source may have its own."""

    format: Any = None  # an extension, or a CustomFormat
    text_field: str = "text"
    document: Literal["file", "paragraph", "line"] = "file"
    encoding: str = "utf-8"
    separator: Annotated[str, msgspec.Meta(min_length=1, max_length=1)] | None = None
    columns: Annotated[list[str], msgspec.Meta(min_length=1)] | Literal["header"] | None = None
    escape: Annotated[str, msgspec.Meta(min_length=1, max_length=1)] | None = None
    dtype: Dtype | None = None
    where: Conditions | None = None
    transform: Any = None
    subset: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    special_tokens: Literal["text", "keep"] | None = None
    split: str = "train"
    holdout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0
    subsample: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1
    on_error: Literal["raise", "skip"] = "raise"
    storage_options: dict[str, Any] | None = None
    timeout_seconds: Amount = 60
    retry_seconds: Annotated[float, msgspec.Meta(ge=0)] = 600

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ConfigError(f'encoding={self.encoding!r} is unknown; use a name such as "cp1252"') from None
        self.encoding = codecs.lookup(self.encoding).name
        if not isinstance(self.format, str | CustomFormat | None):
            raise ConfigError(f'format={self.format!r:.200}: give an extension such as "jsonl", or a CustomFormat')
        if self.transform is not None and not callable(self.transform):
            raise ConfigError("`transform` must be a function from a record to a record, a list of them or None")
        if isinstance(self.columns, list) and len(set(self.columns)) < len(self.columns):
            raise ConfigError(f"columns={self.columns} has a name twice: give each column its own")
        if self.split == naming.ALL and self.holdout:
            raise ConfigError('split="all" reads what `holdout` should keep for validation: leave one of them out')
        for field, operator, value in self.where or []:
            if operator in ("in", "not in") and not isinstance(value, list | tuple | set | frozenset):
                raise ConfigError(f"where: `{field} {operator}` needs a list of values, not {value!r}")
            if operator in ("<", "<=", ">", ">=") and (value is None or isinstance(value, list | tuple | dict)):
                raise ConfigError(f"where: `{field} {operator}` needs a number, a date or a text, not {value!r}")
            if isinstance(value, list) and {bool, str} <= set(map(type, value)):
                raise ConfigError(f"where: {value} mixes words and truth values. In YAML, quote words such as 'no'.")

    @property
    def extension(self) -> str:
        """The `format` setting gives every file this extension, which is empty if it names none."""
        return self.format if isinstance(self.format, str) else ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"  # storage_options holds credentials


class SourceConfig(Reading, kw_only=True):
    """These are the settings of one source, including those that it takes from its mix."""

    path: Any
    weight: Weight = 1
    epochs: Amount | None = None  # in place of a weight
    max_epochs: Positive | None = None
    packing: Any = None  # None for the stream's
    objective: Any = None


_NEVER_NONE = {
    field.name for field in msgspec.structs.fields(SourceConfig) if not field.required and field.default is not None
}


class Phase(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A phase says which settings change from some step on."""

    step: Natural | None = None
    num_tokens: Natural | None = None
    weights: dict[str, Weight] | None = None
    ramp_steps: Natural = 0
    global_batch_size: Positive | None = None
    seq_len: Annotated[int, msgspec.Meta(ge=1, le=MAX_SEQ_LEN)] | None = None
    packing: Any = None
    row_order: RowOrder | None = None
    # Both are for all sources, or by their names.
    exclude: list[str] | str | dict[str, list[str] | str | None] | None = None
    where: Conditions | dict[str, Conditions] | None = None

    def excluded(self, source: str) -> list[str]:
        own = self.exclude.get(source) if isinstance(self.exclude, dict) else self.exclude
        return list(map(os.path.expanduser, [own] if isinstance(own, str) else own or []))

    @property
    def only_filters(self) -> bool:
        is_more = self.weights or self.global_batch_size or self.seq_len or self.packing or self.row_order
        return bool(self.exclude or self.where) and not is_more

    def conditions(self, source: str) -> Conditions:
        return self.where.get(source, []) if isinstance(self.where, dict) else self.where or []

    def __post_init__(self) -> None:
        if self.packing is not None:
            self.packing = convert_mode("packing", self.packing, AnyPacking)
        for conditions in self.where.values() if isinstance(self.where, dict) else [self.where]:
            Reading(where=conditions)  # which checks them
        if (self.step is None) == (self.num_tokens is None):
            raise ConfigError("a phase starts at a `step` or at `num_tokens`: give one of them")
        if self.weights is not None and not any(self.weights.values()):
            raise ConfigError("a phase's `weights` are all 0: give some source a weight")
        if self.ramp_steps and self.weights is None:
            raise ConfigError("`ramp_steps` ramps `weights`, and this phase has none")


class Config(Reading, kw_only=True):
    """A config holds all of a dataset's settings. keywords.py says what each means."""

    source: Any
    tokenizer: Any
    seq_len: Annotated[int, msgspec.Meta(ge=1, le=MAX_SEQ_LEN)]
    batch_size: Positive
    global_batch_size: Positive | None = None
    steps: Positive | None = None
    num_tokens: Positive | None = None
    epochs: Positive | None = None
    drop_last: bool = False
    seed: Natural = 0
    shuffle: bool = True
    shuffle_mb: Amount | None = None
    row_order: RowOrder = "stream"
    packing: AnyPacking = Concat()
    objective: AnyObjective | Custom = Causal()
    bos: bool | int | str | None = None
    eos: bool | int | str | None = None
    pad: bool | int | str | None = None
    temperature: Amount | None = None
    phases: list[Phase] = []
    skip_steps: list[tuple[Natural, Natural]] = []
    rank: Natural | None = None
    world_size: Positive | None = None
    process_group: Any = None
    threads: Annotated[int, msgspec.Meta(ge=0, le=256)] | None = None
    lanes: tuple[Positive, Positive] | None = None
    cache_dir: str | None = None
    cache_gb: Amount = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = [name for name in ("steps", "num_tokens", "epochs") if getattr(self, name)]
        if len(ends) > 1:
            raise ConfigError(f"`{ends[0]}` and `{ends[1]}` both say where the stream ends: give one")
        sources = self.sources()
        is_sized_by_sources = self.split == naming.TRAIN and all(source.epochs for source in sources.values())
        if self.epochs and is_sized_by_sources:
            raise ConfigError("`epochs` is given both for the stream and for its source: give one")
        if not ends and not is_sized_by_sources:
            self.epochs = 1
        if any(first > last for first, last in self.skip_steps):
            raise ConfigError("skip_steps: each entry is [first, last], with first <= last")
        if self.packing.needs_fixed_batch and any(phase.global_batch_size for phase in self.phases):
            raise ConfigError("this packing's rows depend on the global batch size, so no phase may change it")
        self._check_phases(sources)
        self._check_mix(sources)
        self._check_row_order()

    def _check_row_order(self) -> None:
        for row_order in (self.row_order, *(phase.row_order for phase in self.phases)):
            if row_order not in (None, "stream") and self.packing.needs_fixed_batch:
                raise ConfigError(
                    f"row_order={row_order!r} moves rows between steps, which would undo the order that "
                    "`contiguous` or `sort_by_length` gives them. Leave out either that option or `row_order`."
                )

    def _check_phases(self, sources: dict[str, SourceConfig]) -> None:
        packings = [self.packing, *(phase.packing for phase in self.phases if phase.packing)]
        packings += [source.packing for source in sources.values() if source.packing]
        has_own_objectives = any(source.objective for source in sources.values())
        suits_any_seq_len = all(packing.suits_any_seq_len for packing in packings) and not has_own_objectives
        for phase in self.phases:
            changes_rows = phase.packing or (phase.seq_len and not suits_any_seq_len)
            if changes_rows and any(own and own.needs_fixed_batch for own in (self.packing, phase.packing)):
                raise ConfigError("this packing's rows depend on one another, so no phase may change to it or from it")
            if self.epochs and (changes_rows or phase.exclude or phase.where) and phase.step != 0:
                raise ConfigError(
                    "a pass by `epochs` is counted ahead, so after step 0 a phase cannot change its packing, "
                    "`exclude` or `where`, nor `seq_len` except for `concat`. To change them part way, set `steps` "
                    "or `num_tokens` in place of `epochs`: a state of the pass goes on under those."
                )
            if phase.weights and any(source.epochs for source in sources.values()):
                raise ConfigError("a source's `epochs` fixes its weight for the whole run, so no phase may set weights")
            if phase.weights and not any(map(phase.weights.get, sources)):
                raise ConfigError(f"a phase weighs {list(phase.weights)}, and so none of the sources {list(sources)}")

    def _check_mix(self, sources: dict[str, SourceConfig]) -> None:
        if not any(source.weight for source in sources.values()):
            raise ConfigError("every source's `weight` is 0: give some source a weight")
        if len(sources) == 1:
            return
        if self.epochs and self.split == "train":
            raise ConfigError(
                "a mix has no epochs, since its weights use up its sources at different rates: set `steps` or "
                "`num_tokens`. For one pass over everything, give the paths as a list."
            )
        if self.packing.is_contiguous:
            raise ConfigError("a mix moves rows between sources at each step, so it cannot be `contiguous`")

    def sources(self) -> dict[str, SourceConfig]:
        """Return the sources by name, each with the mix's reading settings where it has none of its own."""
        shared = {name: getattr(self, name) for name in Reading.__struct_fields__}
        entries = self.source if isinstance(self.source, Mapping) else {LONE_SOURCE: {"path": self.source}}
        if not entries:
            raise ConfigError("`source` is an empty mix: name at least one source")
        found = {}
        for name, entry in sorted(entries.items(), key=lambda item: str(item[0])):
            if not isinstance(entry, Mapping) or "path" not in entry:
                raise ConfigError(f'source {name!r} must be like {{"path": ..., "weight": 0.5}}')
            # None is "not given", except that it switches off a setting such as the mix's `where`.
            entry = {key: value for key, value in entry.items() if value is not None or key not in _NEVER_NONE}
            if entry.get("epochs") and "weight" in entry:
                raise ConfigError(f"source {name!r} has both `weight` and `epochs`: give one")
            settings = {**shared, **entry}
            if entry.get("objective") is not None:
                settings["objective"] = convert_mode("objective", entry["objective"], AnyObjective)
            if entry.get("packing") is not None:
                settings["packing"] = convert_mode("packing", entry["packing"], AnyPacking)
            if "split" in entry:
                settings.update(self._split_of_source(str(name), entry))
            found[str(name)] = convert(settings, SourceConfig, f"source {name!r}: ")
        return found

    def _split_of_source(self, name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Settle a source's own `split`, so that a mix never gives a record to both training and validation."""
        own = str(entry["split"])
        if naming.is_for_evaluation(own):
            if self.split == naming.TRAIN:
                raise ConfigError(
                    f"source {name!r} has split={own!r} in a mix that is for training. To evaluate on the mix, "
                    'set its own `split` to "all". To train on those files, give them as the `path`.'
                )
            return {}
        if not naming.is_for_evaluation(self.split):
            return {"holdout": entry.get("holdout", 0)} if own == naming.ALL else {}
        if own == naming.ALL:
            raise NoSuchSplit(
                f'source {name!r} has split="all", so it is trained on whole, and has no {self.split!r}. '
                "Leave it out of this mix, or leave its `split` out."
            )
        return {"split": self.split}


def make_config(settings: Mapping[str, Any]) -> Config:
    settings = plain(settings)
    chosen = given(settings)
    objective = settings["objective"] = _objective(chosen.get("objective", "causal"))
    settings["packing"] = convert_mode("packing", chosen.get("packing", objective.default_packing), AnyPacking)
    if isinstance(chosen.get("phases"), list | tuple):
        settings["phases"] = phases_of(chosen)
    return convert(settings, Config)


def phases_of(settings: Mapping[str, Any]) -> list[Phase]:
    phases = settings.get("phases") or []
    return [convert(one, Phase, "phases: ") if isinstance(one, dict) else one for one in phases]


def sources_of(settings: Mapping[str, Any]) -> dict[str, SourceConfig]:
    """Return the sources that some settings name, even if those settings are incomplete."""
    kept = {name: value for name, value in settings.items() if name == "source" or name in Reading.__struct_fields__}
    return make_config({**kept, "tokenizer": None, "seq_len": 1, "batch_size": 1, "steps": 1}).sources()


def _objective(chosen: Any) -> Objective:
    if isinstance(chosen, CustomObjective):
        return Custom(custom=chosen)
    if isinstance(chosen, Custom):
        return chosen
    return cast(Objective, convert_mode("objective", chosen, AnyObjective))
