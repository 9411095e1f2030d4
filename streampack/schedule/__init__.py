"""Which lane fills each slot of each step. It is arithmetic, which every rank does alike without talking."""
