"""From what the user named to documents: find the inputs, divide them into units, and select records."""

from streampack.corpus.documents import DocumentChunk, Documents
from streampack.corpus.inputs import find_inputs
from streampack.corpus.units import Units

__all__ = ["DocumentChunk", "Documents", "Units", "find_inputs"]
