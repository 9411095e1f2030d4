"""The settings: one typed schema, for keywords and for YAML."""

from streampack.config.schema import Config, Phase, Reading, SourceConfig, make_config

__all__ = ["Config", "Phase", "Reading", "SourceConfig", "make_config"]
