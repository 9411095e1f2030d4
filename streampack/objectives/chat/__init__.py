"""Conversations through a chat template, with loss on exactly what the model must generate.

record -> layouts -> Conversation -> scribe -> document -> ids

The scribe's slow way is the writer: masking finds the turns in the rendered text, which is cut into runs.
Its quick way has the writer do that once for a hollow conversation, and fills in the resulting skeleton.
"""

from streampack.objectives.chat.objective import Chat

__all__ = ["Chat"]
