"""What a family reads: a decoder's fields, and the readers of those that most families spell alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from tmcy.backend.model_ops import Activation, Routing
from tmcy.checkpoint.fields import Fields
from tmcy.core.checks import show
from tmcy.models.heads import LMHead
from tmcy.models.layers.attention import Attention
from tmcy.models.layers.dense import Dense
from tmcy.models.layers.embedding import Embedding
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.names import ModuleNames
from tmcy.models.rope import RopeConfig, read_rope, rope_parameters
from tmcy.models.spec import LayerSpec, ModelSpec, Norms

# Sizes past these are taken for mistakes. Planning a model takes time in proportion to its tensors.
MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_HEAD_DIM = 4096
MAX_WIDTH = 2**20
MAX_VOCAB = 2**24
MAX_EXPERTS = 2**16  # in all layers together

_FEATURES = {
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
    "dual_chunk_attention_config": "dual chunk attention",
    "use_bidirectional_attention": "bidirectional attention",
    "use_logn_attn": "log-n attention",
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
}
"""Fields that change the output. They are refused unless the family reads them."""

_ACTIVATIONS = {"silu": Activation.SILU, "swish": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU_TANH}
_WHOLE_MODEL = ("dtype", "torch_dtype", "quantization_config", "compression_config", "tie_word_embeddings")
"""Fields that a multimodal config may hold outside `text_config`."""


class DecoderConfig(Fields):
    """The decoder's fields: hf_overrides, over config.json, over the family's defaults.

    Attributes:
        levels: the fields outside `text_config`, if there is one, and the decoder's own.
        overridden: the names in hf_overrides.
    """

    def __init__(
        self, stored: Fields, overrides: Fields, origin: str, rope_scaling_factor: float, *, multimodal: bool
    ) -> None:
        self.levels: list[Fields] = [self]
        self._stored_keys = set(stored.values)
        if multimodal:
            self.levels.append(Fields({**stored.values, **overrides.values}, origin))
            stored, overrides = _text_config(stored), _with_text_config(overrides)
        super().__init__({**stored.values, **overrides.values}, origin)
        self._sources, self._rope_scaling_factor = [stored, overrides], rope_scaling_factor
        self.overridden = list(overrides.values)

    @property
    def known(self) -> set[str]:
        """The fields that mean something for this model."""
        *others, _ = self._sources
        named = {key for source in others for key in (*source.values, *source.consulted)}
        return {*named, *self._stored_keys, *self.consulted, *_FEATURES, "architectures", "model_type"}

    def defaults(self, **values: Any) -> None:
        """Take these values for the fields that are absent. A null that the config spells out stays null."""
        self._sources.insert(0, Fields(values, self.origin))
        self.values = {**values, **self.values}

    def changed(self, values: Mapping[str, Any]) -> DecoderConfig:
        """The config as a layer with some fields of its own sees it."""
        layer = copy(self)
        layer.values = {**self.values, **values}
        return layer

    def refuse_unread_features(self) -> None:
        """After the family has read what it implements."""
        for key, feature in _FEATURES.items():
            if key not in self.consulted and self.values.get(key):
                raise self.error(f"{key} asks for {feature}, which tmcy does not support for this architecture")
        if not self.flag("is_causal", True):
            raise self.error("is_causal is false, but tmcy supports only causal attention")
        if "sliding_window" not in self.consulted and 0 < (window := self.window(default=True)) < self.max_positions:
            raise self.error(
                f"sliding_window is {window}, but this architecture has no window; "
                'to run without one, set hf_overrides={"sliding_window": None}'
            )

    # Sizes

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", maximum=MAX_LAYERS)

    @property
    def hidden(self) -> int:
        return self.width("hidden_size")

    @property
    def head_dim(self) -> int:
        heads = self.count("num_attention_heads", maximum=MAX_HEADS)
        size = self.count("head_dim", self.hidden // heads, maximum=MAX_HEAD_DIM)
        if size % 2:
            raise self.error(f"head_dim must be even, not {size}")
        return size

    @property
    def max_positions(self) -> int:
        return self.count("max_position_embeddings")

    @property
    def eps(self) -> float:
        return self.positive("rms_norm_eps", 1e-6)

    def width(self, key: str) -> int:
        return self.count(key, maximum=MAX_WIDTH)

    def per_layer(self, key: str) -> list[Any] | None:
        """A field that lists a value for each layer, or None if it is absent."""
        values = self.get(key)
        if values is not None and (not isinstance(values, list) or len(values) != self.layers):
            raise self.error(f"{key} must list {self.layers} layers")
        return values

    # Attention

    def rope_fields(self, layer_type: str | None = None) -> dict[str, Any]:
        """RoPE's parameters. Each source may spell them its own way, so they are merged in one spelling."""
        merged = {key: v for source in self._sources for key, v in rope_parameters(source, layer_type).items()}
        if self._rope_scaling_factor and layer_type != "sliding_attention":
            if merged.get("rope_type", "default") not in ("default", "dynamic"):
                raise self.error(
                    f"rope_scaling_factor cannot be applied on top of rope_type {show(merged['rope_type'])}"
                )
            merged |= {"rope_type": "dynamic", "factor": self._rope_scaling_factor}
        return merged

    def rope(self, parameters: Mapping[str, Any] | None = None, *, partial: bool = False) -> RopeConfig:
        """From `rope_fields()`, or from what the family has made of them."""
        fields = Fields(self.rope_fields() if parameters is None else parameters, f"{self.origin}, RoPE")
        return read_rope(fields, self.head_dim, self.max_positions, partial=partial)

    def attention(self, rope: RopeConfig | None, **settings: Any) -> Attention:
        """Attention with the config's heads. `settings` are the other fields of `Attention`."""
        heads = self.count("num_attention_heads", maximum=MAX_HEADS)
        kv_heads = self.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise self.error(f"num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}")
        return Attention(heads, kv_heads, self.head_dim, rope, **settings)

    def biases(self, qkv: str, output: str) -> dict[str, bool]:
        """The bias settings of `Attention`, from the flags of these names."""
        return {"qkv_bias": self.flag(qkv), "output_bias": self.flag(output)}

    def window(self, *, default: bool | None = None) -> int:
        """`sliding_window`, or 0. Give a `default` for a family in which `use_sliding_window` switches it."""
        window = self.count("sliding_window", 0, minimum=0)
        return window if default is None or self.flag("use_sliding_window", default) else 0

    def windows(self, window: int, slides: Callable[[int], bool] = lambda layer: True) -> list[int]:
        """Each layer's window: by `layer_types`, or without that, for the layers that `slides` picks."""
        kinds = self.per_layer("layer_types")
        if kinds is None:
            return [window if slides(layer) else 0 for layer in range(self.layers)]
        for kind in kinds:
            if kind not in ("full_attention", "sliding_attention"):
                raise self.error(f"layer_types holds {show(kind)}, which is not supported")
            if kind == "sliding_attention" and not window:
                raise self.error("layer_types holds 'sliding_attention', but no sliding_window is in use")
        return [window if kind == "sliding_attention" else 0 for kind in kinds]

    # FFNs

    def dense(self, width: str = "intermediate_size", *, activation: str = "hidden_act", **settings: Any) -> Dense:
        """An FFN from the fields of these names. `settings` are the other fields of `Dense`."""
        name = self.get(activation, "silu")
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise self.error(f"{activation} {show(name)} is not supported; these are: {', '.join(_ACTIVATIONS)}")
        return Dense(self.width(width), _ACTIVATIONS[name], **settings)

    def routing(self, *keys: str, top_k: str = "num_experts_per_tok", **settings: Any) -> Routing:
        """A router. The first of `keys` that is set counts the experts; `settings` go to `Routing`."""
        key = ([key for key in keys if self.get(key)] or keys)[0]
        routing = Routing(self.count(key, maximum=MAX_EXPERTS // self.layers), self.count(top_k), **settings)
        if routing.top_k > routing.experts:
            raise self.error(f"{top_k} {routing.top_k} exceeds {key} {routing.experts}")
        return routing

    # The whole

    def pre_norms(self, mixer: str = "input_layernorm", ffn: str = "post_attention_layernorm") -> Norms:
        return Norms(before_mixer=RMSNorm(mixer, self.eps), before_ffn=RMSNorm(ffn, self.eps))

    def four_norms(self, *, centred: bool, post_eps: float | None = None) -> Norms:
        """A norm before and after each block."""
        return Norms(
            before_mixer=RMSNorm("input_layernorm", self.eps, centred),
            after_mixer=RMSNorm("post_attention_layernorm", post_eps or self.eps, centred),
            before_ffn=RMSNorm("pre_feedforward_layernorm", self.eps, centred),
            after_ffn=RMSNorm("post_feedforward_layernorm", post_eps or self.eps, centred),
        )

    def logit_cap(self) -> float:
        return self.positive("final_logit_softcapping") if self.get("final_logit_softcapping") else 0.0

    def model(
        self,
        layers: list[LayerSpec],
        *,
        names: ModuleNames = ModuleNames(),  # noqa: B008 (frozen)
        embedding: Mapping[str, Any] | None = None,
        head: Mapping[str, Any] | None = None,
    ) -> ModelSpec:
        """The layers between an embedding and an LM head, with any settings of those that are not the defaults."""
        table = Embedding(self.count("vocab_size", maximum=MAX_VOCAB), self.hidden, **embedding or {})
        lm_head = replace(LMHead(RMSNorm("norm", self.eps), self.flag("tie_word_embeddings")), **head or {})
        return ModelSpec(table, tuple(layers), lm_head, names, self.max_positions)


def _text_config(stored: Fields) -> Fields:
    """The decoder's part of a multimodal config. The head is tied if either level says so."""
    text = stored.section("text_config")
    if not text:
        raise stored.error("text_config is missing")
    outer = {key: stored.get(key) for key in _WHOLE_MODEL if stored.get(key) is not None}
    if text.get("tie_word_embeddings"):
        outer.pop("tie_word_embeddings", None)
    return Fields(text | outer, f"{stored.origin}, text_config")


def _with_text_config(overrides: Fields) -> Fields:
    """Overrides of the decoder's fields may stand alone, or in `text_config`."""
    outer = {key: value for key, value in overrides.values.items() if key != "text_config"}
    return Fields(outer | overrides.section("text_config"), overrides.origin)
