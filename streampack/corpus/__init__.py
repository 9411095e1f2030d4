"""This package finds the inputs that the user named, divides them into units, and turns records into documents."""

from streampack.corpus.documents import DocumentChunk, Documents
from streampack.corpus.inputs import find_inputs
from streampack.corpus.units import Units

__all__ = ["DocumentChunk", "Documents", "Units", "find_inputs"]
