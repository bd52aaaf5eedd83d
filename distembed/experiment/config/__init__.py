"""Experiment configs: the schema, and reading files, presets and overrides into it."""

from distembed.experiment.config.loading import apply_overrides, load_config, split_arguments, to_yaml
from distembed.experiment.config.schema import Config, DataConfig, ModelConfig
from distembed.experiment.config.trust import trust_option, untrusted

__all__ = [
    "Config",
    "DataConfig",
    "ModelConfig",
    "apply_overrides",
    "load_config",
    "split_arguments",
    "to_yaml",
    "trust_option",
    "untrusted",
]
