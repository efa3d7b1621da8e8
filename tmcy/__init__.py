"""tmcy: an LLM inference engine."""

from tmcy.comm.host_comm import HostComm
from tmcy.core.batch_op import BatchOp
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.pooling_params import PoolingParams
from tmcy.core.session_param import SessionParam
from tmcy.core.speculative_config import SpeculativeConfig
from tmcy.core.status import Status
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.frontend.metrics import ScheduleMetrics
from tmcy.engine.frontend.model_request import ModelRequest
from tmcy.engine.frontend.output import RequestOutput
from tmcy.generation import Generation, GenerationRequest
from tmcy.pipeline import Pipeline, Response, Session, pipeline
from tmcy.runtime.request_metrics import RequestMetrics
from tmcy.text.chat_template import ChatTemplateConfig
from tmcy.text.tokenizer import Tokenizer
from tmcy.turbomind import TurboMind

__version__ = "0.1.0"

__all__ = [
    "BatchOp",
    "ChatTemplateConfig",
    "Generation",
    "GenerationConfig",
    "GenerationRequest",
    "HostComm",
    "ModelRequest",
    "Pipeline",
    "PoolingParams",
    "RequestMetrics",
    "RequestOutput",
    "Response",
    "ScheduleMetrics",
    "Session",
    "SessionParam",
    "SpeculativeConfig",
    "Status",
    "TensorMap",
    "Tokenizer",
    "TurboMind",
    "TurbomindEngineConfig",
    "pipeline",
]
