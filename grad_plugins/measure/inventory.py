"""Which parameters there are, kept current at the cost of one identity check for each."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from grad_plugins.measure.names import clean
from grad_plugins.measure.reading import Layout, Ownership
from grad_plugins.options import Options, as_tuple, near
from grad_plugins.record.names import matches, module_of, role_of

PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
MODULE_OWN = frozenset(vars(nn.Module()))  # attributes that every module has
_NORMALIZER = re.compile(r"Norm(?![a-z])|Normalization")


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def walk(module: nn.Module, path: str = "", seen: set[int] | None = None) -> Iterator[Any]:
    """(path, module) for each module, once, with the paths that the user wrote."""
    seen = set() if seen is None else seen
    seen.add(id(module))
    yield path, module
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            yield from walk(
                child, path if isinstance(module, PARALLEL) else join(path, clean(name)), seen
            )


def is_normalizer(module: nn.Module) -> bool:
    return any(_NORMALIZER.search(kind.__name__) for kind in type(module).__mro__)


class Inventory:
    """The model's parameters and those that only an optimizer holds."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Any], options: Options) -> None:
        self.model, self._options = model, options
        self.tensors: list[Tensor] = []
        self.named: dict[str, Tensor] = {}
        self._build(optimizers, strict=True)

    def refresh(self, optimizers: Sequence[Any], groups: list[dict[str, Any]]) -> bool:
        """Catch up with layers and groups that were added, replaced or removed."""
        members = list(chain.from_iterable(self._views))
        if (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and [len(group["params"]) for group in groups] == self._group_sizes
            and list(map(id, optimizers)) == self._optimizer_ids
            and (not self._lazy or all(map(is_lazy, self._lazy)))
        ):
            return False
        self._build(optimizers, strict=False)
        return True

    def _build(self, optimizers: Sequence[Any], strict: bool) -> None:
        self.modules: list[tuple[str, nn.Module]] = list(walk(self.model))
        # Live views: they show a replaced layer without another walk. A module without children
        # is watched too, since parametrizing it or adding an adapter gives it some.
        self._views = [m._modules.values() for _, m in self.modules]
        self._views += [m._parameters.values() for _, m in self.modules]  # type: ignore[misc]
        self._members = list(chain.from_iterable(self._views))
        self._optimizer_ids = list(map(id, optimizers))
        groups = [(i, group) for i, o in enumerate(optimizers) for group in o.param_groups]
        self._group_sizes = [len(group["params"]) for _, group in groups]

        found: dict[int, tuple[str, Tensor, nn.Module | None]] = {}
        self._aliases: list[tuple[str, int]] = []
        for path, module in self.modules:
            for attribute, tensor in module._parameters.items():
                if tensor is not None:
                    found.setdefault(id(tensor), (join(path, attribute), tensor, module))
                    self._aliases.append((join(path, attribute), id(tensor)))
        self.in_model = in_model = len(found)
        for number, (_, group) in enumerate(groups):
            for place, tensor in enumerate(group["params"]):
                found.setdefault(id(tensor), (f"param_groups.{number}.{place}", tensor, None))
        self._column = {key: column for column, key in enumerate(found)}
        names = [name for name, _, _ in found.values()]
        self.tensors = [tensor for _, tensor, _ in found.values()]
        self._lazy = [tensor for tensor in self.tensors if is_lazy(tensor)]

        owned = np.full((max(len(optimizers), 1), len(names)), not optimizers)
        group_of = np.full(len(names), -1)
        for number, (index, group) in enumerate(groups):
            columns = [self._column[id(tensor)] for tensor in group["params"]]
            owned[index, columns], group_of[columns] = True, number
        self.ownership = Ownership(owned, group_of)

        selected = np.arange(len(names)) < in_model
        if self._options.include is not None:
            selected &= self._select("include", strict)
        selected &= ~self._select("exclude", strict)
        if strict and in_model and not selected.any():
            raise ValueError("include and exclude leave no parameter to record. Widen them.")
        self.kept = np.flatnonzero(self._select("keep_gradients", strict)).tolist()
        self.layout = self._describe(names, [module for _, _, module in found.values()], selected)
        self.named = dict(zip(names, self.tensors, strict=True))

    def _describe(self, names: list[str], homes: list[Any], selected: np.ndarray) -> Layout:
        layers: dict[str, int] = {}
        shapes = [(0,) if is_lazy(tensor) else tuple(tensor.shape) for tensor in self.tensors]
        normalizers = {kind: is_normalizer(m) for kind, m in {type(m): m for m in homes}.items()}
        return Layout(
            names=names,
            selected=selected,
            size=np.array([np.prod(shape, dtype=np.int64) for shape in shapes], np.int64),
            layer=np.array([layers.setdefault(module_of(n), len(layers)) for n in names], int),
            bias=np.array([role_of(name) == "bias" for name in names], bool),
            matrix=np.array([len(shape) > 1 for shape in shapes], bool),
            embedding=np.array(
                [isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in homes], bool
            ),
            normalizer=np.array([normalizers[type(module)] for module in homes], bool),
            dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in self.tensors],
            fresh=np.array(
                [self.named.get(n, t) is not t for n, t in zip(names, self.tensors, strict=True)],
                bool,
            ),
        )

    def _select(self, option: str, strict: bool) -> np.ndarray:
        chosen = np.zeros(len(self.tensors), bool)
        for item in as_tuple(getattr(self._options, option)):
            if isinstance(item, str):
                keys = [key for name, key in self._aliases if matches(name, item)]
            else:
                by_type = isinstance(item, type)
                modules = [m for _, m in self.modules if isinstance(m, item)] if by_type else [item]
                keys = [id(tensor) for module in modules for tensor in module.parameters()]
            columns = [self._column[key] for key in keys if key in self._column]
            if strict and not columns:
                raise ValueError(self._no_match(option, item))
            chosen[columns] = True
        return chosen

    def _no_match(self, option: str, item: Any) -> str:
        if isinstance(item, str):
            nearest = near(item, (name for name, _ in self._aliases))
            return f"{option}={item!r} matches no parameter. Nearest names: {nearest}."
        label = item.__name__ if isinstance(item, type) else f"this {type(item).__name__}"
        kinds = {type(module).__name__ for _, module in self.modules if module._parameters}
        return f"{option}: the model has no parameters in {label}. It has: {near(label, kinds)}."
