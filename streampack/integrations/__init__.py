"""Thin edges to trainers. Each module imports its own framework, so import the one that you use."""
