"""Whether the weights themselves are still finite."""

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from grad_plugins.measure.inventory import Inventory
from grad_plugins.measure.reader import Reader
from grad_plugins.measure.shards import Ranks, local
from grad_plugins.measure.sums import ABSOLUTE


class WeightCheck:
    """Reads every trained weight, so it is for rare moments. Sharded ranks must call together."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._infinite_at_first: set[str] | None = None

    @torch.no_grad()
    def _sizes(self, ranks: Ranks) -> np.ndarray:
        owned = self._inventory.ownership.by_any.tolist()
        weights = [
            local(tensor).detach()
            if mine and tensor.requires_grad and not is_lazy(tensor)
            else None
            for tensor, mine in zip(self._inventory.tensors, owned, strict=True)
        ]
        sizes = Reader()(weights)[0][:, ABSOLUTE]
        return ranks.total(sizes) if ranks.sharded and ranks.size > 1 else sizes

    def _names(self, chosen: np.ndarray) -> list[str]:
        return [self._inventory.layout.names[column] for column in np.flatnonzero(chosen)]

    def before_update(self, ranks: Ranks) -> None:
        """The first time, note the infinities that the model came with, as in a learnt mask."""
        if self._infinite_at_first is None:
            self._infinite_at_first = set(self._names(np.isinf(self._sizes(ranks))))

    def ruined(self, ranks: Ranks) -> list[str]:
        """Trained parameters that hold NaN, or an infinity that they did not start with."""
        sizes, at_first = self._sizes(ranks), self._infinite_at_first
        names = self._inventory.layout.names
        allowed = np.array([at_first is None or name in at_first for name in names], bool)
        return self._names(np.isnan(sizes) | (np.isinf(sizes) & ~allowed))
