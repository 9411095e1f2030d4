"""Conversations go through a chat template, with a loss on exactly what the model must generate.

A record takes these steps, each with its modules:

1. `layouts` reads it as a Conversation, however it was saved, with `messages` and their `parts`, `calls` and `marks`.
   `regrouping` first gives each message one item, and `unread` checks the record's other fields.
2. `writer` renders that with the `template`, in one of the `forms` that the template's `habits` allow. `breaks` keeps
   its texts from spelling tokens, `masking` finds the assistant's turns, and `reach` checks that nothing was left out.
3. `runs` cuts the rendered text into control tokens and the texts between them.
4. `document` holds those runs in a lane's buffer, and later tokenizes many conversations at once.

Step 2 renders about four times. The one shortcut, `skeleton`, needs a single rendering for a plain conversation.
"""

from streampack.objectives.chat.objective import Chat

__all__ = ["Chat"]
