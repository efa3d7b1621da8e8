"""One rank's weights through their life: filled, edited, put to sleep and woken."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.checkpoint import locate
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.tensor_map import TensorMap
from tmcy.engine.worker.limits import size_text
from tmcy.models.config import ModelConfig, read_config
from tmcy.models.drafters import DrafterCheckpoint, read_drafter
from tmcy.models.weights.model_weights import ModelWeights

logger = logging.getLogger(__name__)


def model_config(directory: Path, config: TurbomindEngineConfig) -> ModelConfig:
    """The checkpoint's config, as the engine's settings change it."""
    return read_config(
        directory,
        dtype=config.dtype,
        hf_overrides=config.hf_overrides,
        rope_scaling_factor=config.rope_scaling_factor,
        quantization=config.quantization,
        model_format=config.model_format,
        kv_bits=config.quant_policy or 16,
    )


def drafter_checkpoint(config: TurbomindEngineConfig, directory: Path, target: ModelConfig) -> DrafterCheckpoint | None:
    """The drafter that has weights, if the engine has one. `directory` is the target's."""
    if not (speculation := config.speculation) or speculation.method == "ngram":
        return None
    found = locate(speculation.model or directory, None, config.download_dir, weights=config.load_format != "random")
    return read_drafter(speculation.method, found, target, directory)


class WeightStore:
    """Call its methods with the device active and no step in flight. Their writes are complete on return.

    Attributes:
        version: 0 for the weights as they were first filled; each later change takes the next number.
        draft_weights: the drafter's, which always come from its own checkpoint.
    """

    def __init__(
        self,
        directory: Path,
        model: ModelConfig,
        device: Device,
        config: TurbomindEngineConfig,
        rank: int = 0,
        ranks: int = 1,
        drafter: DrafterCheckpoint | None = None,
    ) -> None:
        self._directory, self._device, self._config = directory, device, config
        self._drafter, self.speculation = drafter, config.speculation
        self._versions = itertools.count(1)
        self._torn: set[str] = set()  # being written
        self._lent: list[str] = []  # unfilled when the caller got them to edit
        self.version = 0
        self.resident = True
        self._discarded = False
        self._was_lent = self._edited = False  # since they were filled
        self.arena = device.arena()
        try:
            self.weights = self._allocate(model, rank, ranks)
            self.draft_weights = self._allocate(drafter.config, rank, ranks) if drafter else None
            self._fill()
        except BaseException:
            self.close()
            raise

    @property
    def nbytes(self) -> int:
        """What the weights and their adapters take when they are resident."""
        return self.arena.nbytes + self.weights.adapters.nbytes

    def unfilled(self) -> list[str]:
        return list(dict.fromkeys([*self.weights.unfilled(), *sorted(self._torn)]))

    def lend(self) -> TensorMap:
        """The storage, by name. Each unfilled tensor gets a NaN at its end, by which `take_back` sees a write."""
        for name in self.weights.unfilled():
            if name in self.weights.named and name not in self._lent:
                self._device.copy(np.array([np.nan], np.float32), out=self._last_element(name))
                self._lent.append(name)
        self._finish()
        self._was_lent = True
        return TensorMap(self.weights.editable())

    def take_back(self) -> None:
        """Accept the caller's edits, made on the current stream, and pack the quantised matrices."""
        probes = {name: self._device.to_host(self._last_element(name)).astype(np.float32) for name in self._lent}
        if written := [name for name, probe in probes.items() if not np.isnan(probe[0])]:
            self.weights.mark_filled(written)
            self._forget_lent(written)
        self.weights.process()
        self._finish()
        self._edited |= self._was_lent

    def write(self, bucket: dict[str, Array]) -> None:
        """Copy in a bucket that `ModelWeights.check` has passed. If that is cut short, its tensors are unfilled."""
        self._edited = True
        self._torn.update(bucket)
        self.weights.update(bucket)
        self._finish()
        self._torn.difference_update(bucket)
        self._forget_lent(bucket)

    def advance_version(self) -> None:
        self.version = next(self._versions)

    def release(self, *, keep: bool) -> None:
        self._finish()
        self.arena.release(keep=keep)
        self.weights.adapters.release()
        self.resident = False
        if not keep:
            self.weights.discard()
            if self.draft_weights:
                self.draft_weights.discard()
            self._torn.clear()
            self._lent.clear()
            self._discarded = True

    def restore(self) -> None:
        try:
            self.weights.adapters.restore()
            self.arena.restore()
        except MemoryError as error:
            self.weights.adapters.release()
            raise MemoryError(
                f"the weights need {size_text(self.nbytes)} to wake, and {self._device.name} has "
                f"{size_text(self._device.free_bytes())} free; free some memory and call wake_up again"
            ) from error
        self.resident = True
        if self._discarded:
            if self._edited and not self._config.empty_init:
                logger.warning(
                    "Level-2 sleep discarded the updated weights, so the engine now has the checkpoint's again "
                    "(weight_version 0). Call update_weights to replace them, or sleep at level 1 to keep them"
                )
            self._was_lent = self._edited = False
            self._fill()
            self.weights.process()
            self._discarded = False

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self.arena.close()
            if hasattr(self, "weights"):
                self.weights.adapters.close()

    def _allocate(self, model: ModelConfig, rank: int, ranks: int) -> ModelWeights:
        device = self._device
        needed, free = ModelWeights.bytes_needed(model, device, ranks), device.free_bytes()
        shortage = MemoryError(
            f"the weights need {size_text(needed)}, and {device.name} has {size_text(free)} free; use a smaller "
            "model or `quantization`, or free some memory (another engine can sleep, or take a lower "
            "cache_max_entry_count)"
        )
        if needed > free:
            raise shortage
        try:
            return ModelWeights(model, device, self.arena, rank, ranks)
        except MemoryError as error:
            raise shortage from error

    def _fill(self) -> None:
        if self._drafter and self.draft_weights:
            self._fill_from(self._drafter.directory, self.draft_weights)
            self.draft_weights.process()
        if not self._config.empty_init:
            self._fill_from(self._directory, self.weights)
            self.version = 0
        self._finish()

    def _fill_from(self, directory: Path, weights: ModelWeights) -> None:
        if self._config.load_format == "random":
            weights.randomize()
        else:
            weights.load(directory)

    def _forget_lent(self, names: Iterable[str]) -> None:
        filled = set(names)
        self._lent = [name for name in self._lent if name not in filled]

    def _last_element(self, name: str) -> Array:
        return self.weights.named[name].reshape(-1)[-1:]

    def _finish(self) -> None:
        """Wait for the current stream, which the engine's own streams know nothing about."""
        event = self._device.event()
        self._device.driver.record(event.ptr, self._device.current_stream().ptr)
        self._device.driver.synchronize(event.ptr)
