"""The pure middle of the pipeline: a tokenizer, an objective and a packing, fitted to one another."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampack import fingerprints, keyed
from streampack.config import Config
from streampack.errors import ConfigError
from streampack.objectives import Objective
from streampack.packing import Concat, Frame, Packing
from streampack.tokenize import Tokenizer, load_tokenizer
from streampack.tokens import ID_MASK, Tokens


@dataclass(frozen=True)
class Recipe:
    tokenizer: Tokenizer
    objective: Objective
    packing: Packing
    frame: Frame

    @classmethod
    def from_config(cls, config: Config) -> "Recipe":
        chosen = tuple(token for token in (config.bos, config.eos, config.pad) if _is_token(token))
        tokenizer = load_tokenizer(config.tokenizer, chosen, config.retry_seconds)  # type: ignore[arg-type]
        if tokenizer.size > ID_MASK + 1:
            raise ConfigError(f"the tokenizer has {tokenizer.size:,} ids; the limit is {ID_MASK + 1:,}")
        frame = config.objective.adapt(_frame(config, tokenizer), config.packing, tokenizer)
        frame = config.packing.adapt(frame)
        if frame.room < 1 and not (isinstance(config.packing, Concat) and frame.style != "row"):
            raise ConfigError(f"seq_len={frame.seq_len} leaves no room for text between BOS and EOS; raise it")
        return cls(tokenizer, config.objective, config.packing, frame)

    @cached_property
    def ticks_per_row(self) -> int:
        return self.packing.ticks_per_row(self.frame)

    @property
    def isolates_segments(self) -> bool:
        """Whether a row may hold several documents, which its batch asks the model to keep apart."""
        return bool(getattr(self.objective, "isolate", False)) and not self.frame.pad_to

    def tokenize(self, documents: list[bytes], counts: Counter[str]) -> tuple[Tokens, np.ndarray]:
        """The token sequences that are not empty, and the document of each."""
        tokens = self.packing.tokenize(
            documents, lambda texts: self.objective.encode(texts, self.tokenizer, self.frame, counts)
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
        frame = self.frame
        return {
            fingerprints.TOKENIZER: self.tokenizer.digest,
            fingerprints.PACKING: keyed.digest(self.packing.identity()),
            # A tick of `concat` is a token, whatever the rows' length.
            fingerprints.SEQ_LEN: "any" if isinstance(self.packing, Concat) else str(frame.seq_len),
            fingerprints.FRAMING: keyed.digest(frame.bos, frame.eos),
            fingerprints.OBJECTIVE: keyed.digest(frame.style, self.objective.identity(self.tokenizer)),
            **self.objective.fingerprint(),
        }


def _is_token(given: object) -> bool:
    return given is not None and not isinstance(given, bool)


def _frame(config: Config, tokenizer: Tokenizer) -> Frame:
    def find(role: str, is_usual: bool) -> int | None:
        given = getattr(config, role)
        if given is False or (given is None and not is_usual):
            return None
        found = tokenizer.resolve(role, given if _is_token(given) else None, role)
        if found is None:
            raise ConfigError(f"the tokenizer names no {role.upper()} token: set `{role}` to one, or to false")
        return found

    is_framed = config.objective.is_framed
    bos, eos = find("bos", is_framed and bool(tokenizer.template.prefix)), find("eos", is_framed)
    # Padding is known by its position, so any id will do.
    pad = find("pad", "pad" in tokenizer.roles)
    return Frame(config.seq_len, bos, eos, next(i for i in (pad, eos, tokenizer.roles.get("eos"), 0) if i is not None))
