"""Statistics of the whole gradient from each rank's part of it."""

import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from grad_plugins.measure.inventory import Inventory
from grad_plugins.measure.sums import COUNT, NONFINITE, PEAK, SPREAD, TOTAL, mean


def _loaded(module: str, name: str) -> Any:
    """A class from a module that is slow to import. Nothing is an instance until it is loaded."""
    return getattr(sys.modules.get(module), name, ())


def local(tensor: Any) -> Any:
    """This rank's part of a tensor, or None for None."""
    if type(tensor) in (Tensor, nn.Parameter) or not hasattr(tensor, "placements"):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        raise _refusal("a gradient is a partial DTensor, whose parts have not been summed yet")
    with torch.no_grad():
        return tensor.to_local()


def _refusal(reason: str) -> Exception:
    return NotImplementedError(
        f"grad_plugins cannot read this run's gradients: {reason}. It supports DDP, FSDP with "
        "use_orig_params=True, fully_shard and tensor parallelism. Use one of those, or remove it."
    )


def refuse_deepspeed(*things: object) -> None:
    """Raise if a model, optimizer or strategy is DeepSpeed's."""
    if any("DeepSpeed" in kind.__name__ for thing in things for kind in type(thing).__mro__):
        raise _refusal("DeepSpeed keeps, unscales and clips them inside its own engine")


def _awaited(wrapper: Any) -> list[Tensor]:
    """The parameters without whose gradient a DDP wrapper averages nothing, and then fails."""
    if wrapper.find_unused_parameters or wrapper.static_graph:
        return []
    named = wrapper.module.named_parameters()
    tensors = [t for n, t in named if t.requires_grad and n not in wrapper.parameters_to_ignore]
    # It waits for those that were trainable when it was made. If that has changed, we cannot tell.
    return (
        tensors if len(tensors) == wrapper._get_ddp_logging_data()["num_parameter_tensors"] else []
    )


class Ranks:
    """How the parameters are spread over processes, and the collectives that join their numbers.

    Only a model that is itself distributed takes part. A process group alone does not mean that
    every rank will call us.
    """

    def __init__(self, inventory: Inventory) -> None:
        modules = [module for _, module in inventory.modules]
        refuse_deepspeed(inventory.model)
        ddp = [m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
        flat_type = _loaded("torch.distributed.fsdp", "FullyShardedDataParallel")
        flat = next((m for m in modules if isinstance(m, flat_type)), None)
        dtensor_type = _loaded("torch.distributed.tensor", "DTensor")
        meshed = any(isinstance(tensor, dtensor_type) for tensor in inventory.tensors)
        if any(name.endswith("_flat_param") for name in inventory.layout.names):
            raise _refusal("FSDP with use_orig_params=False hides each layer in one flat tensor")

        if flat is None and any(hasattr(t, "_fsdp_flattened") for t in inventory.tensors):
            raise ValueError(
                "FSDP has sharded this module's parameters. Pass the FullyShardedDataParallel "
                "wrapper around it (trainer.model in Lightning), so that the shards can be joined."
            )

        self.sharded = flat is not None or meshed
        self._group = ddp[0].process_group if ddp and not self.sharded else None
        self.size = dist.get_world_size(self._group) if ddp or self.sharded else 1
        self._rank = dist.get_rank(self._group) if self.size > 1 else 0
        self.leader = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        self._counts = np.array([self._is_first(t, flat) for t in inventory.tensors], bool)
        self._flat = flat is not None
        self._device = next((local(t).device for t in inventory.tensors), torch.device("cpu"))
        strict = {id(tensor) for wrapper in ddp for tensor in _awaited(wrapper)}
        self.required = np.array([id(tensor) in strict for tensor in inventory.tensors], bool)
        self.strict = bool(strict)

    def _is_first(self, tensor: Any, flat: Any) -> bool:
        """Whether this rank is the first of those that hold the same elements."""
        if hasattr(tensor, "placements"):
            if tensor.device_mesh.size() != self.size:
                raise _refusal("a parameter's device mesh covers only some of the ranks")
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            return not any(placement.is_replicate() and index for placement, index in places)
        if flat is not None and getattr(tensor, "_fsdp_flattened", False):
            strategy = flat.sharding_strategy.name
            if "HYBRID" in strategy:
                return dist.get_rank(flat._inter_node_pg) == 0
            return strategy != "NO_SHARD" or self._rank == 0
        return self._rank == 0

    def _reduce(self, values: np.ndarray, op: Any) -> np.ndarray:
        on_cpu = "gloo" in dist.get_backend(self._group)
        device = self._device if self._device.type != "cpu" else "cuda"
        tensor = torch.from_numpy(values).to("cpu" if on_cpu else device)
        dist.all_reduce(tensor, op, self._group)
        return tensor.cpu().numpy()

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of an array over the ranks."""
        return self._reduce(values.astype(np.float64), dist.ReduceOp.SUM)

    @np.errstate(all="ignore")
    def join(
        self, table: np.ndarray, present: np.ndarray, probes: np.ndarray, loss: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """The same four things for the whole model: one collective, and one more if sharded."""
        # A replica counts once, yet a NaN that only another replica holds must not go unseen.
        counts = self._counts[:, None]
        between = (table[:, TOTAL] * mean(table))[:, None]
        own = np.where(counts, np.hstack([table, between, probes]), 0)
        block = np.column_stack([own, present, table[:, NONFINITE]])
        summed = self.total(np.append(block, loss / self.size))
        block, width = summed[:-1].reshape(block.shape), table.shape[1]
        whole = block[:, :width].copy()
        if self.sharded:
            peaks = np.ascontiguousarray(own[:, PEAK])
            # A maximum over gloo can drop NaN, which the sums have kept.
            largest = self._reduce(peaks, dist.ReduceOp.MAX)
            whole[:, PEAK] = np.where(whole[:, NONFINITE] > 0, whole[:, PEAK], largest)
            whole[:, SPREAD] += np.maximum(block[:, width] - whole[:, TOTAL] * mean(whole), 0)
        unseen = (block[:, -1] > 0) & (whole[:, NONFINITE] == 0)
        whole[unseen, COUNT + 1 :] = np.nan
        whole[unseen, NONFINITE] = block[unseen, -1]
        return whole, block[:, -2] > 0, block[:, width + 1 : -2], float(summed[-1])

    def complete(self, inventory: Inventory) -> None:
        """Give the layout whole sizes and shapes where FSDP shows each rank a flat slice."""
        if self._flat:
            layout = inventory.layout
            layout.size = self.total(layout.size * self._counts).astype(np.int64)
            layout.matrix = ~layout.bias & ~layout.normalizer
