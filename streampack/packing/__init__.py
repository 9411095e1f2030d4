"""Documents' tokens to rows. Pure: no I/O, and no state but what a lane passes in."""

from streampack.packing.base import Frame, Packing
from streampack.packing.best_fit import BestFit
from streampack.packing.concat import Concat, Window
from streampack.packing.sentences import Sentences
from streampack.packing.whole import Greedy, OnePerRow

__all__ = ["AnyPacking", "BestFit", "Concat", "Frame", "Greedy", "OnePerRow", "Packing", "Sentences", "Window"]

AnyPacking = Concat | BestFit | Greedy | Sentences | Window | OnePerRow
