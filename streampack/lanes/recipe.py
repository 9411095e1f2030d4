"""Fit a tokenizer, an objective and a packing to one another. They are the pure middle of the pipeline."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import msgspec
import numpy as np

from streampack.config import Config, SourceConfig
from streampack.core import fingerprints, keyed
from streampack.core.tokens import ID_MASK, Tokens
from streampack.errors import ConfigError
from streampack.objectives import Causal, Chat, Classify, Objective, Preference
from streampack.packing import Packing, RowSpec
from streampack.packing.best_fit import BestFit
from streampack.packing.whole import WholeDocuments
from streampack.tokenize import Tokenizer, load_tokenizer
from streampack.tokenize.spelled import keeping_controls, without_spelled_frames

_BATCH_OPTIONS = ("isolate", "shift", "flatten", "loss_on_special", "token_type_ids", "ignore_index", "max_repeats")
_PAIR_OPTIONS = ("share_prompt", "dense_mask")


def tokenizer_of(config: Config) -> Tokenizer:
    chosen = tuple(token for token in (config.bos, config.eos, config.pad) if _is_token(token))
    tokenizer = load_tokenizer(config.tokenizer, chosen, config.retry_seconds)
    if tokenizer.size > ID_MASK + 1:
        raise ConfigError(f"the tokenizer has {tokenizer.size:,} ids; the limit is {ID_MASK + 1:,}")
    return tokenizer


@dataclass(frozen=True)
class Recipe:
    """A recipe says how one source's documents become rows. The sources of a mix share the tokenizer."""

    tokenizer: Tokenizer
    objective: Objective
    packing: Packing
    spec: RowSpec
    keeps_special_tokens: bool = False

    @classmethod
    def fit(
        cls, config: Config, tokenizer: Tokenizer, source: SourceConfig | None, packing: Packing, seq_len: int
    ) -> Recipe:
        """Fit a source's recipe to the stream's `packing` and `seq_len`. With no source, fit the stream's own."""
        config.objective.check_batches(packing)  # the stream's own builds them, whatever a source's packing is
        objective = _objective_of(source, config.objective)
        own_packing = source.packing if source else None
        if own_packing is None and not objective.adds_bos_and_eos and not packing.keeps_documents_whole:
            own_packing = BestFit() if objective is not config.objective else None
        if own_packing:
            if own_packing.needs_fixed_batch or (packing.has_one_document_a_row and own_packing != packing):
                raise ConfigError(f"a source cannot have the packing `{own_packing.kind}` in a `{packing.kind}` stream")
            packing = own_packing
        spec = packing.adapt(objective.adapt(_row_spec(config, objective, tokenizer, seq_len), packing, tokenizer))
        needs_room = spec.style == "row" or not packing.suits_any_seq_len
        if needs_room and spec.room < 1:
            raise ConfigError(f"seq_len={spec.seq_len} leaves no room for text between BOS and EOS; raise it")
        recipe = cls(tokenizer, objective, packing, spec, source is not None and source.special_tokens == "keep")
        if recipe.keeps_special_tokens and not recipe.can_keep_special_tokens:
            raise ConfigError(
                f'special_tokens="keep" cannot be used with the objective `{objective.kind}`, which places special '
                "tokens itself. Leave it out, or in a mix give it to the sources of plain text alone."
            )
        return recipe

    @property
    def can_keep_special_tokens(self) -> bool:
        return self.objective.reads_text_only or isinstance(self.objective, Classify)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.objective, Chat)

    @property
    def truncates_unasked(self) -> bool:
        """This is true if conversations that are longer than a row are cut, and no setting says so."""
        return self.is_chat and isinstance(self.packing, WholeDocuments) and self.packing.overflow is None

    @cached_property
    def ticks_per_row(self) -> int:
        return self.packing.ticks_per_row(self.spec)

    def tokenize(
        self, documents: list[bytes], counts: Counter[str], key: int = 0, origins: np.ndarray | None = None
    ) -> tuple[Tokens, np.ndarray]:
        """Give the token sequences that are not empty, and the document of each. Draws go by `key` and `origins`."""
        places = np.arange(len(documents)) if origins is None else origins
        keeps = self.keeps_special_tokens and bytes in set(map(type, documents))
        tokenizer = keeping_controls(self.tokenizer) if keeps else self.tokenizer

        def encode(texts: list[bytes]) -> Tokens:
            return self.objective.encode_drawing(texts, tokenizer, self.spec, counts, key, places)

        tokens = self.packing.tokenize(documents, encode)
        if keeps:
            tokens = without_spelled_frames(tokens, self.spec.bos, self.spec.eos)
        lengths = tokens.lengths
        kept = lengths.nonzero()[0]
        owners = kept if tokens.owners is None else tokens.owners[kept]
        if len(kept) < len(lengths):
            counts["empty_records"] += len(documents) - len(set(owners.tolist()))
            tokens = tokens.only(tokens.ids, lengths)
        return tokens, owners

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """This holds all that fixes the ticks of a lane, by the name of the setting to blame."""
        spec = self.spec
        return {
            fingerprints.TOKENIZER: self.tokenizer.digest,
            fingerprints.PACKING: keyed.digest(self.packing.identity()),
            fingerprints.SEQ_LEN: "any" if self.packing.suits_any_seq_len else str(spec.seq_len),
            fingerprints.FRAMING: keyed.digest(spec.bos, spec.eos),
            fingerprints.OBJECTIVE: keyed.digest(spec.style, self.objective.identity(self.tokenizer)),
            **self.objective.fingerprint(),
            **({fingerprints.SPECIAL_TOKENS: "keep"} if self.keeps_special_tokens else {}),
        }


def _is_token(given: object) -> TypeGuard[int | str]:
    return given is not None and not isinstance(given, bool)


def _objective_of(source: SourceConfig | None, shared: Objective) -> Objective:
    """Give a source's objective, with the batch options of the stream's, since a batch mixes sources."""
    own = source.objective if source else None
    if own is None:
        return shared
    is_pairs = isinstance(shared, Preference)
    if not (isinstance(own, Causal) and isinstance(shared, Causal)) or isinstance(own, Preference) != is_pairs:
        raise ConfigError(
            "a source may have its own objective only among `causal` and `chat`, which share batches, "
            "or as `preference` in a stream of `preference`"
        )
    options = _BATCH_OPTIONS + _PAIR_OPTIONS if is_pairs else _BATCH_OPTIONS
    for name in options:
        if getattr(own, name) not in (getattr(shared, name), getattr(Preference(), name)):
            raise ConfigError(f"`{name}` is the same for a whole batch: set it in the stream's objective")
    return msgspec.structs.replace(own, **{name: getattr(shared, name) for name in options})


def _row_spec(config: Config, objective: Objective, tokenizer: Tokenizer, seq_len: int) -> RowSpec:
    def find(role: str, is_usual: bool) -> int | None:
        given = getattr(config, role)
        if role != "pad" and not is_usual and not objective.adds_bos_and_eos and objective is not config.objective:
            return None  # those of the stream are for its other sources
        if given is False or (given is None and not is_usual):
            return None
        found = tokenizer.resolve(role, given if _is_token(given) else None, role)
        if found is None:
            raise ConfigError(f"the tokenizer names no {role.upper()} token: set `{role}` to one, or to false")
        return found

    is_usual = objective.adds_bos_and_eos
    bos = find("bos", is_usual and bool(tokenizer.frame.prefix))
    eos = find("eos", is_usual)
    # Padding is known by its position, so any id will do.
    candidates = (find("pad", "pad" in tokenizer.roles), eos, tokenizer.roles.get("eos"), 0)
    pad = next(token for token in candidates if token is not None)
    return RowSpec(seq_len, bos, eos, pad)
