"""`streampack shard` is an external radix sort on a random key, whose last pass writes the shards."""
