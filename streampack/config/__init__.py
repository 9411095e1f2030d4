"""One typed schema holds the settings, whether they come as keywords or as YAML."""

from streampack.config.schema import Config, Phase, Reading, SourceConfig, make_config

__all__ = ["Config", "Phase", "Reading", "SourceConfig", "make_config"]
