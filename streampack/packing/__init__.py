"""This package turns documents' tokens into rows. It does no I/O, and has no state but what a lane passes in."""

from streampack.packing.base import Packing, RowSpec
from streampack.packing.best_fit import BestFit
from streampack.packing.concat import Concat, Window
from streampack.packing.sentences import Sentences
from streampack.packing.whole import Greedy, OnePerRow

__all__ = ["AnyPacking", "BestFit", "Concat", "Greedy", "OnePerRow", "Packing", "RowSpec", "Sentences", "Window"]

AnyPacking = Concat | BestFit | Greedy | Sentences | Window | OnePerRow
