"""The shard format, as docs/internals/formats.md specifies it: blocks of tar, a seek table, and a manifest."""
