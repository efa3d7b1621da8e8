"""The multi-token prediction layer that Qwen3.5 and Qwen3-Next have in their own checkpoints."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from tmcy.backend.layouts import Array
from tmcy.backend.model_ops import Linear, Norm, Normed, Operand, Store
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.files import stored_tensors
from tmcy.checkpoint.tensors import Part, Share
from tmcy.models.config import Architecture, ModelConfig, read_config
from tmcy.models.drafters.context_attention import ContextAttention
from tmcy.models.drafters.drafter import Target
from tmcy.models.drafters.eagle import EagleDrafter
from tmcy.models.layers.attention import Attention
from tmcy.models.layers.embedding import Embedding, EmbeddingBlock
from tmcy.models.layers.norm import RMSNorm
from tmcy.models.names import ModuleNames
from tmcy.models.weights.builder import WeightBuilder
from tmcy.models.weights.model_weights import ModelWeights

_ARCHITECTURES = ("Qwen3_5", "Qwen3Next")


class _Names(ModuleNames):
    """Its tensors are those under "mtp.", and all others are the target's."""

    def published(self, name: str) -> str | None:
        _, found, rest = f".{name}".partition(".mtp.")
        return f"mtp.{rest}" if found else None

    def spellings(self, module: str) -> list[str]:
        return [module]


@dataclass(frozen=True)
class MtpInput(Embedding):
    """What stands in front of the layer. It has no table, since the target's embedding serves."""

    eps: float = 1e-6

    def build(self, weights: WeightBuilder, module: str, *, std: float) -> MtpInputBlock:
        def norm(half: str) -> Norm:
            return RMSNorm(f"pre_fc_norm_{half}", self.eps, centred=True).build(weights, "mtp")

        fc = Part("mtp.fc", (self.hidden, 2 * self.hidden), weights.hidden, Share.whole(2 * self.hidden))
        norms = norm("embedding"), norm("hidden")
        return MtpInputBlock(self, None, 0, fc=weights.linear([fc]), pair_norms=norms)


@dataclass(frozen=True)
class MtpInputBlock(EmbeddingBlock):
    fc: Linear
    pair_norms: tuple[Norm, Norm]


class Mtp(EagleDrafter):
    """A state is a last hidden state, and the layer's input is fc(pair). It has no head of its own."""

    def __init__(self, weights: ModelWeights, target: Target) -> None:
        block = weights.decoder.embedding
        assert isinstance(block, MtpInputBlock)
        super().__init__(weights, target, target.weights.decoder.embedding, block.pair_norms, norm_output=True)
        self._fc, self._input_norm = block.fc, weights.decoder.branches[0].pre_norm
        self.layer_hooks = {target.model.layers: lambda x: target.model.final_norm(x, out=self._state[: len(x)])}

    def _read_target(self, *, out: Array) -> None:
        """The hook has written them."""

    def _begin_stream(self, state: Array, pair: Array, *, out: Array) -> Operand:
        assert self._input_norm is not None
        self._passes.model.ops.project(pair, self._fc, Store(out))
        return Normed(out, self._input_norm)


def read_mtp(directory: Path, target: ModelConfig, target_directory: Path) -> ModelConfig:
    """The layer is like the target's last attention layer. `directory` may be another release of the target."""
    layers = [layer for layer in target.spec.layers if isinstance(layer.mixer, Attention)]
    if not (layers and target.architecture.name.startswith(_ARCHITECTURES)):
        raise CheckpointError(f"it is for Qwen3.5 and Qwen3-Next, and the target is a {target.architecture.name}")
    names, head = _Names(decoder="mtp"), target.spec.lm_head
    is_quantized = _is_quantized(directory, names)
    spec = replace(
        target.spec,
        embedding=MtpInput(target.shape.vocab, target.shape.hidden, eps=head.norm.eps),
        layers=(replace(layers[-1], mixer=ContextAttention(**vars(layers[-1].mixer))),),
        head=replace(head, tied=False, borrowed=True),
        names=names,
    )
    quantization = read_config(directory).quantization if is_quantized else None
    return ModelConfig(Architecture("MTP", names), spec, target.shape, (), quantization)


def _is_quantized(directory: Path, names: ModuleNames) -> bool:
    """The files tell, since a quantiser that skips the layer need not say so in config.json."""
    if not any(directory.glob("*.safetensors")):  # loading reports their lack, unless the weights are to be random
        return False
    stored = [name for name in map(names.published, stored_tensors(directory)) if name]
    if not stored:
        raise CheckpointError(
            f"{directory} holds no mtp tensors, which fine-tunes and quantised copies often leave out; "
            "give the original checkpoint as the speculative model"
        )
    return any("scale" in name.rpartition(".")[2] for name in stored)
