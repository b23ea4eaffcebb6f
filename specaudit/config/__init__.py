"""Configuration: `specaudit.toml`, or `[tool.specaudit]` in `pyproject.toml`."""

from specaudit.config.loading import CONFIG_NAME, load_config
from specaudit.config.policy import EffectPolicy, Policy, SpeculationPolicy
from specaudit.config.settings import Config, FailOn, Ignore

__all__ = [
    "CONFIG_NAME",
    "Config",
    "EffectPolicy",
    "FailOn",
    "Ignore",
    "Policy",
    "SpeculationPolicy",
    "load_config",
]
