"""Shards are blocks of tar with a seek table and a manifest, as docs/internals/formats.md specifies."""
