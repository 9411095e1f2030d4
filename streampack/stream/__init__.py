"""From documents to the rows of each step: lanes, the grid that orders them, mixing and counting."""
