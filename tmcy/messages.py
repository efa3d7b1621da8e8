"""Configs and results, where LMDeploy's programs import them from."""

from enum import IntEnum

from tmcy import GenerationConfig, RequestMetrics, Response, ScheduleMetrics, SpeculativeConfig, TurbomindEngineConfig

__all__ = [
    "GenerationConfig",
    "QuantPolicy",
    "RequestMetrics",
    "Response",
    "ScheduleMetrics",
    "SpeculativeConfig",
    "TurbomindEngineConfig",
]


class QuantPolicy(IntEnum):
    """Names for the values of `TurbomindEngineConfig.quant_policy`."""

    NONE = 0
    INT4 = 4
    INT8 = 8
