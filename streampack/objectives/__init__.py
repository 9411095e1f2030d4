"""An objective says what a model learns: which part of a record is a document, and which arrays its rows become."""

from streampack.objectives.base import Objective
from streampack.objectives.causal import Causal
from streampack.objectives.chat import Chat
from streampack.objectives.classify import Classify
from streampack.objectives.mlm import MaskedLM
from streampack.objectives.preference import Preference

__all__ = ["AnyObjective", "Causal", "Chat", "Classify", "MaskedLM", "Objective", "Preference"]

AnyObjective = Causal | MaskedLM | Chat | Classify | Preference
