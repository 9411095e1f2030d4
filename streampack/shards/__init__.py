"""This package holds the shard format, as docs/formats.md specifies it: blocks of tar, a seek table, and a manifest."""
