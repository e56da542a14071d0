"""Everything that is measured for one model, from backward to the optimizer step."""

import math
import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from grad_plugins.measure.clearing import Witness
from grad_plugins.measure.copies import copy_of, histogram
from grad_plugins.measure.inventory import Inventory
from grad_plugins.measure.reader import Reader
from grad_plugins.measure.reading import CHANGE, PROBES, Reading, Structure
from grad_plugins.measure.shards import Ranks, local, refuse_deepspeed
from grad_plugins.measure.strays import Strays
from grad_plugins.measure.sums import ABSOLUTE, COUNT, NONFINITE, PEAK, SQUARE, ZEROS, unscale
from grad_plugins.measure.units import UnitProbe
from grad_plugins.measure.updates import BUDGET, Sampler
from grad_plugins.options import Options

# Steps between samples of the weights. Primes, so that parts which take turns are all seen.
_SAMPLE_SMALL, _SAMPLE_LARGE, _SAMPLE_MANY = 11, 23, 47


@dataclass(slots=True)
class Snapshot:
    """This rank's sums after a backward pass, already divided by the loss scale."""

    table: np.ndarray
    present: np.ndarray
    wanted: np.ndarray  # requires a gradient
    scale: float | None
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    spent: set[int | None] = field(default_factory=set)  # optimizers that have stepped on it
    sources: list[Any] = field(default_factory=list)  # weak references to the gradients
    at_check: np.ndarray | None = None  # non-finite counts when a scaler made its own check


def _rate(group: dict[str, Any]) -> float:
    rate = group.get("lr")
    return math.nan if rate is None else float(rate)


class Meter:
    """Reads a model's gradients, and turns the latest read into one optimizer step's numbers."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], options: Options) -> None:
        refuse_deepspeed(*optimizers)
        self.optimizers, self._options = optimizers, options
        self.inventory = Inventory(model, optimizers, options)
        self._reader, self._sampler = Reader(), Sampler()
        self._witnesses: dict[int, Witness] = defaultdict(Witness)
        self._sample_after: dict[int, int] = defaultdict(int)
        self._groups = [optimizer.param_groups for optimizer in optimizers]
        self._infinite_at_first: set[str] | None = None
        self._adopt()
        self.strays = Strays(self.inventory)
        self._check_kept()

    def _adopt(self) -> None:
        """Start afresh on everything that refers to parameters by position."""
        self.ranks = Ranks(self.inventory)
        self.ranks.complete(self.inventory)
        self.snapshot: Snapshot | None = None
        self.units = UnitProbe()
        self._flags: list[bool] = []
        self._wanted = np.empty(0, bool)
        self._masks: dict[tuple[bytes, int | None], tuple[np.ndarray, np.ndarray, int]] = {}
        self._probes: np.ndarray | None = None
        self._probed_step = -1
        self._sampler.forget()
        for witness in self._witnesses.values():
            witness.release()
        self._witnesses.clear()

    def _check_kept(self) -> None:
        inventory = self.inventory
        if inventory.kept and self.ranks.sharded:
            raise ValueError("keep_gradients would have to gather a sharded gradient. Remove it.")
        tensors = [inventory.tensors[column] for column in inventory.kept]
        need = sum(t.numel() * max(t.element_size(), 4) for t in tensors if not is_lazy(t))
        if need > self._options.max_gradient_bytes:
            raise ValueError(
                f"keep_gradients needs {need:,} bytes for one step, and max_gradient_bytes is "
                f"{self._options.max_gradient_bytes:,}. Keep fewer parameters or raise it."
            )

    def _gradients(self) -> list[Any]:
        # A frozen parameter may hold a stale gradient, which is not this step's.
        gradients = [t.grad if t.requires_grad else None for t in self.inventory.tensors]
        return list(map(local, gradients)) if self.ranks.sharded else gradients

    def read(self, scale: float | None = None, guarded: bool = True) -> Snapshot:
        """Measure what ``.grad`` holds. ``guarded`` says that the scale's owner skips overflows."""
        self.settle()
        self._groups = [optimizer.param_groups for optimizer in self.optimizers]
        groups = [group for own in self._groups for group in own]
        if self.inventory.refresh(self.optimizers, groups):
            self._adopt()
            self.strays.release()
            self.strays = Strays(self.inventory)
        tensors, gradients = self.inventory.tensors, self._gradients()
        table, present = self._reader(gradients)
        if scale is not None and scale != 1:
            unscale(table, scale or math.nan)
        complete = np.count_nonzero(present) == len(tensors)
        flags = [True] * len(tensors) if complete else [t.requires_grad for t in tensors]
        if flags != self._flags:
            self._flags, self._wanted = flags, np.array(flags, bool)
        snapshot = Snapshot(table, present, self._wanted, scale if guarded else None)
        for column in self.inventory.kept:
            if present[column]:
                name = self.inventory.layout.names[column]
                snapshot.kept[name] = copy_of(gradients[column], scale or 1)
        if len(self.optimizers) > 1:
            snapshot.sources = [None if t.grad is None else weakref.ref(t.grad) for t in tensors]
            if self.snapshot:
                self._carry_over(self.snapshot, snapshot)
        if self.units.alive:
            self.units.look(tensors)
        self.snapshot = snapshot
        return snapshot

    def _carry_over(self, old: Snapshot, new: Snapshot) -> None:
        """Keep the sums of parameters that were toggled off after their backward pass."""
        spent = self.inventory.ownership.owned[[i for i in old.spent if i is not None]].any(0)
        keep = old.wanted & ~new.wanted & ~spent
        if None not in old.spent and keep.any():
            new.table[keep] = old.table[keep]
            new.present = np.where(keep, old.present, new.present)
            new.wanted = new.wanted | keep
            new.kept = {**old.kept, **new.kept}

    def whole(self, scale: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Read now: the table of sums over all shards, and which parameters have a gradient."""
        snapshot = self.read(scale)
        if self.ranks.sharded and self.ranks.size > 1:
            return self.ranks.join(snapshot.table, snapshot.present, self._table(), 0)[:2]
        return snapshot.table, snapshot.present

    def has_read(self, index: int | None) -> bool:
        """Whether there is a read that this optimizer has not stepped on yet."""
        snapshot = self.snapshot
        if snapshot is None or {index, None} & snapshot.spent:
            return False
        if index is None or not snapshot.spent or not snapshot.sources:
            return True
        # Since another optimizer stepped, a backward pass may have run that we were not told of.
        tensors, sources = self.inventory.tensors, snapshot.sources
        pairs = (
            (tensors[c].grad, sources[c])
            for c in np.flatnonzero(self.inventory.ownership.owned[index])
        )
        return all(now is None or (then is not None and then() is now) for now, then in pairs)

    def _nonfinite_now(self) -> np.ndarray:
        return self._reader(self._gradients())[0][:, NONFINITE]

    def scaler_checked(self) -> None:
        """A scaler has just looked for overflows, so no repair from here on will save the step."""
        if self.snapshot is not None and np.count_nonzero(self.snapshot.table[:, NONFINITE]):
            self.snapshot.at_check = self._nonfinite_now()

    def _masks_for(self, wanted: np.ndarray, index: int | None) -> tuple:
        key = wanted.tobytes(), index
        if key not in self._masks:
            if len(self._masks) > 16:
                self._masks.clear()
            ownership = self.inventory.ownership
            mine = ownership.by_any if index is None else ownership.owned[index]
            stepped = wanted & mine
            trainable = wanted & (mine | ~ownership.by_any)
            self._masks[key] = trainable, stepped, zlib.crc32(stepped.tobytes())
        return self._masks[key]

    def unreduced(self) -> np.ndarray | None:
        """The unused parameters that keep DDP from averaging this step's gradients, if any."""
        if not self.ranks.strict or self.snapshot is None:
            return None
        unused = self.ranks.required & self.snapshot.wanted & ~self.snapshot.present
        return unused if unused.any() and self.snapshot.present.any() else None

    def take(
        self, step: int, index: int | None, loss: float | None, units: bool = False
    ) -> Reading:
        """The latest read as the step of one optimizer, or of all for None."""
        snapshot = self.snapshot
        assert snapshot is not None
        self.settle()
        snapshot.spent.add(index)
        table, present = snapshot.table, snapshot.present
        trainable, stepped, stream = self._masks_for(snapshot.wanted, index)
        witness = self._witnesses[stream]
        if (news := witness.check(self.inventory.tensors, table, stepped)) is not None:
            self._table()[witness.column, news] = 1
        if units and self.units.alive:
            self.units.report(self._table())
        self.strays.end_step()
        probes, loss_given = self._probes, loss is not None
        loss = math.nan if loss is None else loss
        # A rank with unused parameters is about to fail; the others may still wait in backward.
        if self.ranks.size > 1 and self.unreduced() is None:
            table, present, probes, loss = self.ranks.join(table, present, self._table(), loss)
        total = math.sqrt(np.add.reduce(table[:, SQUARE][stepped]))
        groups = self._groups if index is None else self._groups[index : index + 1]
        reading = Reading(
            step,
            self.inventory.layout,
            table,
            present,
            trainable,
            stepped,
            stream,
            index or 0,
            total,
            nonfinite=not math.isfinite(total)
            and (snapshot.scale == 0 or bool(table[stepped, NONFINITE].any())),
            loss=loss,
            loss_given=loss_given,
            lr=max([_rate(group) for own in groups for group in own], default=math.nan),
            scale=snapshot.scale,
            probes=probes,
            probed_step=self._probed_step,
        )
        self._probes, self._probed_step = None, -1
        return reading

    def _table(self) -> np.ndarray:
        if self._probes is None:
            self._probes = np.zeros((len(self.inventory.tensors), PROBES))
        return self._probes

    def sample(self, reading: Reading) -> None:
        """Before an update: copy some weights, if it is time to see how far they move."""
        if self._infinite_at_first is None:
            self._infinite_at_first = set(self._weights_where(np.isinf))
        if reading.step < self._sample_after[reading.stream]:
            return
        columns = np.flatnonzero(reading.trainable)
        pause = _SAMPLE_SMALL if reading.layout.size[columns].sum() <= BUDGET else _SAMPLE_LARGE
        pause = _SAMPLE_MANY if len(columns) > 100 else pause
        first = not self._sample_after[reading.stream]
        self._sample_after[reading.stream] = reading.step + (1 if first else pause)
        sparse = reading.table[:, ZEROS] > 0.9 * reading.table[:, COUNT]
        by_rows = (reading.layout.embedding | sparse).tolist()
        tensors = self.inventory.tensors
        chosen = [
            (c, local(tensors[c]), local(tensors[c].grad) if by_rows[c] else None)
            for c in columns.tolist()
            if not is_lazy(tensors[c])
        ]
        self._sampler.take(reading.step, chosen)

    def settle(self) -> None:
        """After an update: compare the weights with their sample."""
        if self._sampler.step is not None:
            self._sampler.compare(self._table())
            self._probed_step = self._sampler.step
            self._sampler.forget()

    def peek(self) -> tuple[int, np.ndarray] | None:
        """The last sampled update, before a later step has brought it in. Needs no collective."""
        if self.ranks.sharded:
            return None
        if self._sampler.step is None:
            return None if self._probes is None else (self._probed_step, self._probes)
        probes = np.zeros((len(self.inventory.tensors), PROBES))
        self._sampler.compare(probes)
        return (self._sampler.step, probes) if probes[:, CHANGE].any() else None

    def repaired(self, reading: Reading) -> bool:
        """Whether the gradients of a non-finite reading have since been made finite or cleared."""
        counts = self.snapshot.at_check if self.snapshot else None
        left = (self._nonfinite_now() if counts is None else counts)[reading.stepped].sum(
            keepdims=True
        )
        together = self.ranks.size > 1 and self.unreduced() is None
        return reading.scale != 0 and not (self.ranks.total(left) if together else left)[0]

    @torch.no_grad()
    def _weights_where(self, test: Any) -> list[str]:
        tensors = self.inventory.tensors
        owned = self.inventory.ownership.by_any.tolist()
        weights = [
            local(tensor).detach()
            if mine and tensor.requires_grad and not is_lazy(tensor)
            else None
            for tensor, mine in zip(tensors, owned, strict=True)
        ]
        sizes = Reader()(weights)[0][:, ABSOLUTE]
        sizes = self.ranks.total(sizes) if self.ranks.sharded and self.ranks.size > 1 else sizes
        return [self.inventory.layout.names[column] for column in np.flatnonzero(test(sizes))]

    def ruined_weights(self) -> list[str]:
        """Trained parameters that hold NaN, or an infinity that they did not start with."""
        names = np.array(self.inventory.layout.names, object)
        at_first = self._infinite_at_first
        allowed = np.array([at_first is None or name in at_first for name in names], bool)
        return self._weights_where(lambda sizes: np.isnan(sizes) | (np.isinf(sizes) & ~allowed))

    def structure(self, stale_after: int = 2) -> Structure:
        ownership = self.inventory.ownership
        groups = [group for own in self._groups for group in own]
        return Structure(
            ownership.by_any,
            np.array([*map(_rate, groups), math.nan])[ownership.group],
            max((float(group.get("initial_lr") or 0) for group in groups), default=0),
            self.strays.unregistered() if self.optimizers else [],
            self.strays.stale(stale_after),
        )

    def histograms(self, scale: float | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Counts and edges for each recorded gradient of the latest read that is finite."""
        snapshot, layout = self.snapshot, self.inventory.layout
        if snapshot is None or self.ranks.sharded or not self.ranks.leader:
            return {}
        peaks, gradients = snapshot.table[:, PEAK], self._gradients()
        return {
            layout.names[c]: histogram(gradients[c], peaks[c], scale or 1)
            for c in np.flatnonzero(layout.selected & np.isfinite(peaks) & (layout.size > 0))
            if gradients[c] is not None
        }

    def clear(self, which: np.ndarray | None = None) -> None:
        """Set these parameters' gradients, or all, to None."""
        tensors: list[Tensor] = self.inventory.tensors
        for column in range(len(tensors)) if which is None else np.flatnonzero(which):
            tensors[column].grad = None

    def release(self) -> None:
        """Remove every hook."""
        self.strays.release()
        for witness in self._witnesses.values():
            witness.release()
