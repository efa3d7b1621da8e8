"""Chat templates, where LMDeploy's programs import them from. The models themselves are in `tmcy.models`."""

from tmcy.text.chat_template import ChatTemplateConfig
from tmcy.text.python_templates import MODELS, BaseChatTemplate

__all__ = ["MODELS", "BaseChatTemplate", "ChatTemplateConfig"]
