"""Experiment configs: the schema, and reading files, presets and overrides into it."""

from distembed.experiment.config.loader import load_config, split_arguments, to_yaml
from distembed.experiment.config.reader import read_override
from distembed.experiment.config.schema import Config, ModelConfig

__all__ = ["Config", "ModelConfig", "load_config", "read_override", "split_arguments", "to_yaml"]
