"""The pure middle of the pipeline: a tokenizer, an objective and a packing, fitted to one another."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import numpy as np

from streampack.config import Config
from streampack.core import fingerprints, keyed
from streampack.core.tokens import ID_MASK, Tokens
from streampack.errors import ConfigError
from streampack.objectives import Objective
from streampack.packing import Packing, RowSpec
from streampack.tokenize import Tokenizer, load_tokenizer


def tokenizer_of(config: Config) -> Tokenizer:
    chosen = tuple(token for token in (config.bos, config.eos, config.pad) if _is_token(token))
    tokenizer = load_tokenizer(config.tokenizer, chosen, config.retry_seconds)
    if tokenizer.size > ID_MASK + 1:
        raise ConfigError(f"the tokenizer has {tokenizer.size:,} ids; the limit is {ID_MASK + 1:,}")
    return tokenizer


@dataclass(frozen=True)
class Recipe:
    """How one source's documents become rows. The sources of a mix share the tokenizer."""

    tokenizer: Tokenizer
    objective: Objective
    packing: Packing
    spec: RowSpec

    @classmethod
    def fit(cls, config: Config, tokenizer: Tokenizer) -> "Recipe":
        objective, packing = config.objective, config.packing
        spec = packing.adapt(objective.adapt(_row_spec(config, tokenizer), packing, tokenizer))
        needs_room = spec.style == "row" or not packing.suits_any_seq_len
        if needs_room and spec.room < 1:
            raise ConfigError(f"seq_len={spec.seq_len} leaves no room for text between BOS and EOS; raise it")
        return cls(tokenizer, objective, packing, spec)

    @cached_property
    def ticks_per_row(self) -> int:
        return self.packing.ticks_per_row(self.spec)

    @property
    def isolates_segments(self) -> bool:
        """Whether a row may hold several documents, which its batch asks the model to keep apart."""
        return self.objective.isolates and not self.packing.has_one_document_a_row

    def tokenize(self, documents: list[bytes], counts: Counter[str]) -> tuple[Tokens, np.ndarray]:
        """The token sequences that are not empty, and the document of each."""
        tokens = self.packing.tokenize(
            documents, lambda texts: self.objective.encode(texts, self.tokenizer, self.spec, counts)
        )
        kept = tokens.lengths.nonzero()[0]
        owners = kept if tokens.owners is None else tokens.owners[kept]
        if len(kept) < len(tokens.lengths):
            counts["empty_records"] += len(documents) - len(set(owners.tolist()))
            tokens = tokens.only(tokens.ids, tokens.lengths)
        return tokens, owners

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """What fixes the ticks of a lane, by the name of the setting to blame."""
        spec = self.spec
        return {
            fingerprints.TOKENIZER: self.tokenizer.digest,
            fingerprints.PACKING: keyed.digest(self.packing.identity()),
            fingerprints.SEQ_LEN: "any" if self.packing.suits_any_seq_len else str(spec.seq_len),
            fingerprints.FRAMING: keyed.digest(spec.bos, spec.eos),
            fingerprints.OBJECTIVE: keyed.digest(spec.style, self.objective.identity(self.tokenizer)),
            **self.objective.fingerprint(),
        }


def _is_token(given: object) -> TypeGuard[int | str]:
    return given is not None and not isinstance(given, bool)


def _row_spec(config: Config, tokenizer: Tokenizer) -> RowSpec:
    def find(role: str, is_usual: bool) -> int | None:
        given = getattr(config, role)
        if given is False or (given is None and not is_usual):
            return None
        found = tokenizer.resolve(role, given if _is_token(given) else None, role)
        if found is None:
            raise ConfigError(f"the tokenizer names no {role.upper()} token: set `{role}` to one, or to false")
        return found

    is_usual = config.objective.adds_bos_and_eos
    bos = find("bos", is_usual and bool(tokenizer.template.prefix))
    eos = find("eos", is_usual)
    # Padding is known by its position, so any id will do.
    candidates = (find("pad", "pad" in tokenizer.roles), eos, tokenizer.roles.get("eos"), 0)
    pad = next(token for token in candidates if token is not None)
    return RowSpec(config.seq_len, bos, eos, pad)
