"""A preference pair is two conversations with one prompt, each written as `chat` writes it.

`layouts` finds the two in a record, `joining` makes one document of their tokens, and `rows` finds them in a batch.
"""

from streampack.objectives.preference.objective import Preference

__all__ = ["Preference"]
