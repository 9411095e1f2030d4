"""An objective says what a model learns: which part of a record is a document, and which arrays its rows become."""

from streampack.objectives.base import Objective
from streampack.objectives.causal import Causal
from streampack.objectives.chat import Chat
from streampack.objectives.classify import Classify
from streampack.objectives.mlm import MaskedLM

__all__ = ["AnyObjective", "Causal", "Chat", "Classify", "MaskedLM", "Objective"]

AnyObjective = Causal | MaskedLM | Chat | Classify
