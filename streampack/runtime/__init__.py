"""This package runs a stream in a process: it keeps the position, starts workers and talks to other ranks."""
