"""The schedule says which lane fills each slot of each step. Every rank works it out alike, without talking."""
