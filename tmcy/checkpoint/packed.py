"""A model's quantised matrices, and the checks on what is packed into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tmcy.backend.interface import Device
from tmcy.backend.layouts import Array
from tmcy.checkpoint.fields import CheckpointError, listing
from tmcy.checkpoint.files import FLOAT_DTYPES, StoredTensor
from tmcy.checkpoint.filling import Origin, Seed, on_host
from tmcy.checkpoint.formats import Grouped
from tmcy.checkpoint.packing import PackedMatrix, PackedRows, PackTask, pack_all


class PackedWeights:
    """A module's codes, scales and zeros mean something only together, so a module is written whole.

    Args:
        dtype: the model's.
        reordered: the modules group their inputs in an order of their own (desc_act).
    """

    def __init__(self, matrices: Sequence[PackedMatrix], device: Device, dtype: np.dtype, *, reordered: bool) -> None:
        self._device, self._dtype, self._reordered = device, device.storage_dtype(dtype), reordered
        self._modules: dict[str, list[PackedRows]] = {}
        for matrix in matrices:
            for rows in matrix.rows:
                self._modules.setdefault(rows.part.module, []).append(rows)
        self._orders: dict[str, PackTask] = {}  # what the modules of reordered matrices were last packed with

    def owns(self, name: str) -> bool:
        module, _, suffix = name.rpartition(".")
        return module in self._modules and suffix != "bias"

    def forget(self) -> None:
        self._orders.clear()

    def random_tensors(self, first_seed: int) -> dict[str, Origin]:
        return {f"{module}.weight": Seed(seed) for seed, module in enumerate(self._modules, first_seed)}

    def plan(self, tensors: Mapping[str, Origin]) -> list[PackTask]:
        """The tasks for those of `tensors` that belong here. Raises ValueError, and writes nothing."""
        by_module: dict[str, dict[str, Origin]] = {}
        for name in filter(self.owns, tensors):
            by_module.setdefault(name.rpartition(".")[0], {})[name] = tensors[name]
        tasks = [self._task(rows, given) for module, given in by_module.items() for rows in self._modules[module]]

        leaders: dict[PackedMatrix, PackTask] = {}
        for task in (self._orders | _reordered(tasks)).values():
            leader = leaders.setdefault(task.rows.matrix, task)
            if not np.array_equal(np.asarray(task.order), np.asarray(leader.order)):
                modules = f"{leader.rows.part.module} and {task.rows.part.module}"
                raise CheckpointError(f"{modules} are one matrix here, so their g_idx must be equal")
        return tasks

    def write(self, tasks: list[PackTask], description: str | None = None) -> None:
        pack_all(self._device, tasks, self._dtype, description)
        self._orders |= _reordered(tasks)

    def _task(self, rows: PackedRows, given: dict[str, Origin]) -> PackTask:
        module, encoding = rows.part.module, rows.encoding
        weight: StoredTensor | Seed | Array = given.get(f"{module}.weight")
        if isinstance(weight, Seed) or weight is not None and weight.dtype in FLOAT_DTYPES.values():
            if len(given) > 1:
                raise ValueError(f"{module} is given both as a plain weight and as quantised tensors")
            if self._reordered:
                raise ValueError(f"{module} has desc_act, so it takes only its quantised tensors, not a plain weight")
            return PackTask(rows.from_16_bits(), [weight])

        names, index = [piece.name for piece in rows.pieces], f"{module}.{encoding.group_index}"
        if missing := [name for name in names + [index] * self._reordered if name not in given]:
            raise ValueError(f"{module} is packed whole, so the same bucket must also hold {listing(missing)}")
        order = self._order(index, given[index], rows) if index in given else None
        return PackTask(rows, [given[name] for name in names], order)

    def _order(self, name: str, tensor: Origin, rows: PackedRows) -> np.ndarray | None:
        """The inputs sorted by their group, or None if the config says that they are sorted already."""
        assert isinstance(rows.encoding, Grouped)
        inputs = rows.part.matrix[1]
        groups = on_host(self._device, tensor).reshape(inputs)
        natural = np.arange(inputs) // (rows.encoding.group or inputs)
        if not self._reordered:
            if not np.array_equal(groups, natural):
                raise CheckpointError(f"{name} reorders the inputs, but the config has no desc_act")
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], natural):
            raise CheckpointError(f"{name} does not give each group {rows.encoding.group} inputs")
        return order


def _reordered(tasks: list[PackTask]) -> dict[str, PackTask]:
    """By module, and without the tensors, which must not be kept alive."""
    return {task.rows.part.module: task._replace(origins=()) for task in tasks if task.order is not None}
