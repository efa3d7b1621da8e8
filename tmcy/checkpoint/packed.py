"""A model's quantised matrices, and the checks on what is packed into them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tmcy.backend.interface import Arena, Device
from tmcy.checkpoint.config import ModelConfig
from tmcy.checkpoint.fields import CheckpointError, listing
from tmcy.checkpoint.files import FLOAT_DTYPES
from tmcy.checkpoint.filling import Origin, Seed, on_host
from tmcy.checkpoint.formats import Grouped
from tmcy.checkpoint.layout import Layout, Slab
from tmcy.checkpoint.packing import PackJob, pack_all


class PackedWeights:
    """A module's codes, scales and zeros mean something only together, so a module is written whole.

    Attributes:
        matrices: by role.
    """

    def __init__(self, config: ModelConfig, layout: Layout, device: Device, arena: Arena) -> None:
        self._config, self._device = config, device
        self._slabs: dict[str, list[Slab]] = {}
        for slab in layout.slabs():
            self._slabs.setdefault(slab.part.module, []).append(slab)
        self._orders: dict[str, PackJob] = {}  # what the modules of reordered matrices were last packed with
        self.matrices = {
            role: device.quantized(stack.format, stack.shape, config.shape.dtype, arena)
            for role, stack in layout.packed.items()
        }

    def owns(self, name: str) -> bool:
        module, _, suffix = name.rpartition(".")
        return module in self._slabs and suffix != "bias"

    def forget(self) -> None:
        self._orders.clear()

    def random_tensors(self, first_seed: int) -> dict[str, Origin]:
        return {f"{module}.weight": Seed(seed) for seed, module in enumerate(self._slabs, first_seed)}

    def plan(self, tensors: Mapping[str, Origin]) -> list[PackJob]:
        """The jobs for those of `tensors` that belong here. Raises ValueError, and writes nothing."""
        by_module: dict[str, dict[str, Origin]] = {}
        for name in filter(self.owns, tensors):
            by_module.setdefault(name.rpartition(".")[0], {})[name] = tensors[name]
        jobs = [self._job(slab, given) for module, given in by_module.items() for slab in self._slabs[module]]

        leaders: dict[str, PackJob] = {}
        for job in (self._orders | _reordered(jobs)).values():
            leader = leaders.setdefault(job.slab.role, job)
            if not np.array_equal(np.asarray(job.order), np.asarray(leader.order)):
                modules = f"{leader.slab.part.module} and {job.slab.part.module}"
                raise CheckpointError(f"{modules} are one matrix here, so their g_idx must be equal")
        return jobs

    def write(self, jobs: list[PackJob]) -> None:
        pack_all(self._device, jobs, self.matrices, self._device.storage_dtype(self._config.shape.dtype))
        self._orders |= _reordered(jobs)

    def _job(self, slab: Slab, given: dict[str, Origin]) -> PackJob:
        module, encoding = slab.part.module, slab.encoding
        weight = given.get(f"{module}.weight")
        if isinstance(weight, Seed) or weight is not None and weight.dtype in FLOAT_DTYPES.values():
            if len(given) > 1:
                raise ValueError(f"{module} is given both as a plain weight and as quantised tensors")
            if self._config.reordered:
                raise ValueError(f"{module} has desc_act, so it takes only its quantised tensors, not a plain weight")
            return PackJob(slab.from_16_bits(), [weight])

        names, index = [piece.name for piece in slab.pieces], f"{module}.{encoding.group_index}"
        if missing := [name for name in names + [index] * self._config.reordered if name not in given]:
            raise ValueError(f"{module} is packed whole, so the same bucket must also hold {listing(missing)}")
        order = self._order(index, given[index], slab) if index in given else None
        return PackJob(slab, [given[name] for name in names], order)

    def _order(self, name: str, tensor: Origin, slab: Slab) -> np.ndarray | None:
        """The inputs sorted by their group, or None if the config says that they are sorted already."""
        assert isinstance(slab.encoding, Grouped)
        inputs = slab.part.matrix[1]
        groups = on_host(self._device, tensor).reshape(inputs)
        natural = np.arange(inputs) // (slab.encoding.group or inputs)
        if not self._config.reordered:
            if not np.array_equal(groups, natural):
                raise CheckpointError(f"{name} reorders the inputs, but the config has no desc_act")
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], natural):
            raise CheckpointError(f"{name} does not give each group {slab.encoding.group} inputs")
        return order


def _reordered(jobs: list[PackJob]) -> dict[str, PackJob]:
    """By module, and without the tensors, which must not be kept alive."""
    return {job.slab.part.module: job._replace(origins=()) for job in jobs if job.order is not None}
