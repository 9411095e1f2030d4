"""Conversations through a chat template, with loss on exactly what the model must generate.

record -> layouts -> Conversation -> masking -> text and spans -> runs -> objective -> ids
"""

from streampack.objectives.chat.objective import Chat

__all__ = ["Chat"]
