"""What a checkpoint can do besides generating, and how its inputs must be written for each of those things."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tmcy.checkpoint.sentence_transformers import PoolingSettings, has_pooling_settings, read_pooling_settings
from tmcy.core import checks
from tmcy.core.pooling_params import PoolingParams
from tmcy.models.heads import PoolingHead
from tmcy.pipeline.pooling_task import PoolingTask
from tmcy.text.chat_template import ChatTemplate
from tmcy.text.tokenizer import Tokenizer
from tmcy.turbomind import TurboMind

# Qwen3-Reranker is trained on this text, which its files do not hold.
_QWEN3_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: "
)
_QWEN3_ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Pooler:
    """Makes the tasks of one model. A method raises ValueError if the model cannot do that.

    `Pipeline.embed` and its like describe the arguments.
    """

    def __init__(self, engine: TurboMind, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._engine, self._tokenizer, self._template = engine, tokenizer, template
        self._model = engine.model_config

    @cached_property
    def settings(self) -> PoolingSettings:
        """sentence-transformers saves an adapter with settings of its own."""
        adapter = self._engine.adapter_dir
        return read_pooling_settings(adapter if adapter and has_pooling_settings(adapter) else self._engine.model_dir)

    @property
    def labels(self) -> list[str]:
        """The names of the score head's outputs. There are none without one."""
        head = self._model.spec.head
        return list(head.labels) if isinstance(head, PoolingHead) else []

    def embedding(
        self,
        *,
        pooling: Any = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        adapter_name: str | None = None,
    ) -> PoolingTask:
        texts_only, settings, prompt = bool(prompt or prompt_name), self.settings, self._prompt(prompt, prompt_name)
        skips_prompt = prompt and not settings.pools_prompt and settings.template_variables is None
        params = PoolingParams(
            method=settings.method if pooling is None else pooling,
            start=self._prompt_length(prompt) if skips_prompt else 0,
            dimensions=settings.dimensions if dimensions is None else dimensions,
            normalize=settings.normalize if normalize is None else normalize,
        )
        checks.integer("dimensions", params.dimensions or 1, 1, self._model.shape.hidden)
        return replace(
            self._task(partial(self._write, prompt, None), truncate, adapter_name, params),
            texts_only=texts_only or bool(skips_prompt),
        )

    def classification(self, *, truncate: bool = False, adapter_name: str | None = None) -> PoolingTask:
        head = self._score_head("classify")
        activation = _sigmoid if head.multi_label or len(head.labels) == 1 else _softmax
        return self._scoring(head, partial(self._write, "", None), truncate, adapter_name, activation)

    def reward(self, *, truncate: bool = False, adapter_name: str | None = None) -> PoolingTask:
        head = self._score_head("give rewards")
        if len(head.labels) != 1:
            raise ValueError(f"a reward model has one label, and this has {len(head.labels)}; use classify")
        return self._scoring(head, partial(self._write, "", None), truncate, adapter_name, np.asarray)

    def ranking(
        self, query: str, *, instruction: str | None = None, truncate: bool = False, adapter_name: str | None = None
    ) -> PoolingTask:
        """Its inputs are the documents."""
        if not isinstance(query, str):
            raise ValueError(f"the query must be a string, not {checks.show(query)}")
        settings, prompt = self.settings, self._prompt(instruction, None)
        write, squash = partial(self._write, prompt, query), _sigmoid if settings.sigmoid else np.asarray
        if self.labels:
            if len(self.labels) > 2:
                raise ValueError(f"a reranker has one label or two, and this has {len(self.labels)}; use classify")
            head = self._score_head("rerank")
            task = self._scoring(head, write, truncate, adapter_name, lambda scores: squash(_log_odds(scores[::-1])))
            return replace(task, texts_only=True)

        answer_ids = settings.answer_ids
        if not answer_ids:
            question = _QWEN3_QUESTION.format(instruction=prompt or _QWEN3_INSTRUCTION, query=query)
            answer_ids, write = self._qwen3_answers(), partial(self._write_qwen3, question)
        if max(answer_ids) >= self._model.shape.vocab:
            raise ValueError(f"the reranker's answers {answer_ids} are not all in the model's vocabulary")
        task = self._task(write, truncate, adapter_name, None)
        return replace(task, answer_ids=answer_ids, texts_only=True, activation=lambda x: squash(_log_odds(x)))

    def _task(
        self, write: Callable[[str], list[int]], truncate: bool, adapter_name: str | None, params: PoolingParams | None
    ) -> PoolingTask:
        room = self._engine.session_len - (params is None)  # logits come with a sampled token
        limit, truncate = min(room, self.settings.max_length or room), checks.flag("truncate", truncate)
        return PoolingTask(self._engine, self._tokenizer, self._template, write, limit, truncate, adapter_name, params)

    def _scoring(
        self,
        head: PoolingHead,
        write: Callable[[str], list[int]],
        truncate: bool,
        adapter_name: str | None,
        activation: Callable[[np.ndarray], np.ndarray],
    ) -> PoolingTask:
        task = self._task(write, truncate, adapter_name, PoolingParams(score=True))
        return replace(task, padding_id=head.pad_token_id, activation=activation)

    def _score_head(self, purpose: str) -> PoolingHead:
        head = self._model.spec.head
        if not isinstance(head, PoolingHead) or not head.layers:
            raise ValueError(f"this model has no score head, so it cannot {purpose}")
        return head

    def _qwen3_answers(self) -> tuple[int, ...]:
        answers = [self._tokenizer.encode(word, add_special_tokens=False) for word in ("yes", "no")]
        is_qwen3 = self._model.has_lm_head and self._model.architecture.name == "Qwen3ForCausalLM"
        if not is_qwen3 or self.settings.mode is not None or any(len(ids) != 1 for ids in answers):
            raise ValueError(
                "this model cannot rerank: that needs a score head, Qwen3-Reranker, or sentence-transformers' "
                "LogitScore module; with an embedding model, compare the embeddings"
            )
        return tuple(ids[0] for ids in answers)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None or not isinstance(prompt, str):
                raise ValueError(f"give either a prompt's name or its text as a string, not {checks.show(prompt)}")
            return prompt
        if (name := self.settings.default_prompt_name if name is None else name) is None:
            return ""
        if not self.settings.prompts:
            raise ValueError(f"this model has no named prompts, so none called {checks.show(name)}")
        return self.settings.prompts[checks.choice("prompt_name", name, self.settings.prompts)]

    def _prompt_length(self, prompt: str) -> int:
        """Without a special token that the tokenizer ends every text with."""
        ids = self._write("", None, prompt)
        return len(ids) - (ids[-1] in self._tokenizer.special_ids.values())

    def _write(self, prompt: str, query: str | None, text: str) -> list[int]:
        """The ids of a text, or of a query and a document, as sentence-transformers writes them."""
        settings = self.settings
        if settings.lower_case:
            prompt, query, text = prompt.lower(), query and query.lower(), text.lower()
        if settings.template_variables is not None:
            turns = [("user", text)] if query is None else [("query", query), ("document", text)]
            messages = [
                {"role": role, "content": content} for role, content in [("system", prompt)] * bool(prompt) + turns
            ]
            return self._template.prompt_ids(messages, {"add_generation_prompt": False} | settings.template_variables)
        return (
            self._tokenizer.encode(prompt + text)
            if query is None
            else self._tokenizer.encode_pair(prompt + query, text)
        )

    def _write_qwen3(self, question: str, document: str) -> list[int]:
        return self._tokenizer.encode(question + document + _QWEN3_ENDING, add_special_tokens=False)


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """The first logit, less the second if there is one."""
    return logits[:1] - logits[1:].sum()


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits))
