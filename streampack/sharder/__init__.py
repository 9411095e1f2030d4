"""These jobs write a corpus once: `shard` by an external radix sort on a random key, and `tokenize` in one pass."""
