"""The forward pass as a graph of values, which goes on where autograd's graph is cut."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from grad_plugins.measure.names import clean
from grad_plugins.trace import operations as known
from grad_plugins.trace.probe import Probe, Reading, WeakMap, is_local
from grad_plugins.trace.sites import Locator, Site, decorator_line

next_node_number = torch._C._autograd._get_sequence_nr

_PLAIN = frozenset({int, float, bool, str, type(None)})


@dataclass(eq=False, slots=True)
class Op:
    """One call of a torch function."""

    name: str
    site: Site
    inputs: list["Value"]
    index: int = 0
    numbers: tuple[float, ...] = ()
    """Its plain Python arguments."""
    from_python: bool = False
    """Whether data came in as numbers, lists or arrays."""
    single: bool = False
    """Whether it is a softmax or norm over one element."""
    custom: bool = False
    """Whether it is an autograd Function."""
    within: "Op | None" = None
    """The autograd Function whose forward ran it."""
    outputs: list[Reading] = field(default_factory=list)

    @property
    def base(self) -> str:
        """The name without the underscore of an in-place form."""
        return self.name.removesuffix("_")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor's contents at one time; a write in place makes a new value."""

    op: Op | None
    """None for what existed before the step, or was made out of sight."""
    reading: Reading | None
    cut: Op | None = None
    """What kept it out of the graph, although an input was in it."""
    origin: str = ""
    """With no op: "parameter", "buffer", "batch", "outside", or "hidden" if it has a history."""
    name: str = ""
    escaped: type | None = None
    """The Python type as which it left torch."""


def tensors_in(item: Any) -> Iterator[Tensor]:
    """The tensors in any nest of sequences, mappings and dataclasses."""
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, Mapping):
        yield from tensors_in(list(item.values()))
    elif is_dataclass(item):
        yield from tensors_in([getattr(item, part.name, None) for part in fields(item)])
    elif isinstance(item, list | tuple):
        for part in item:
            if isinstance(part, Tensor):
                yield part
            elif type(part) not in _PLAIN:
                yield from tensors_in(part)


def toward_sources(values: Iterable[Value]) -> Iterator[Value]:
    """These values and all that they were computed from, nearest first."""
    order = list(values)
    seen = set(order)
    for value in order:
        yield value
        fresh = set(value.op.inputs) - seen if value.op else set()
        seen |= fresh
        order += fresh


def ancestry(values: Iterable[Value]) -> set[Value]:
    return set(toward_sources(values))


class Tape:
    """Records operations. Call it with ``__torch_function__`` disabled. It holds no activation."""

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], batch: Any, probe: Probe
    ) -> None:
        self.parameters = parameters
        self.has_batch = batch is not None
        paths = {id(module): (clean(path), module) for path, module in model.named_modules()}
        self.modules = dict(paths.values())
        self.ops: list[Op] = []
        self.results: defaultdict[Op, list[Value]] = defaultdict(list)
        self.sources: dict[str, Value] = {}
        """Each parameter's value, once something has read it."""
        self.losses: list[Value] = []
        self.makers: dict[int, Op] = {}
        """The operation behind each autograd node, by the node's sequence number."""
        self.values: WeakMap[Value] = WeakMap()
        self.opaque = False
        """Whether part of the graph was built out of sight, as TorchScript does."""
        self._probe = probe
        self._locator = Locator({key: path for key, (path, _) in paths.items()})
        self._origins: WeakMap[tuple[str, str]] = WeakMap()
        self._stored: WeakMap[Value] = WeakMap()
        self._written: WeakMap[Value] = WeakMap()
        self._grad_switch: Op | None = None
        self._function: tuple[tuple[int, int], Op] | None = None
        for tensor in tensors_in(batch):
            self._origins[tensor] = ("batch", "")
        # In reverse, so that a tied tensor keeps its first name.
        for path, module in reversed(paths.values()):
            for origin, slots in (("buffer", module._buffers), ("parameter", module._parameters)):
                for name, held in slots.items():
                    if held is not None:
                        self._origins[held] = (origin, f"{path}.{name}" if path else name)
        for name, tensor in parameters.items():
            self._origins[tensor] = ("parameter", name)

    def parameter_name(self, tensor: Tensor) -> str | None:
        origin, name = self._origins.get(tensor) or ("", "")
        return name if origin == "parameter" else None

    def begin(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> tuple[Op, list[Tensor], list[Tensor]]:
        """Note a call's arguments before it can overwrite them.

        Returns the operation, the tensors that it reads, and those of them that are in the graph.
        """
        site, function = self._locator.site(frame), self._locator.function(frame)
        within = self._enter_function(*function) if function else None
        given = [*args, *kwargs.values()]
        if name in known.SHAPED_BY_FIRST:
            given = given[1:]
        elif name in known.SHAPED_BY_REST:
            given = given[:1]
        tensors = list(tensors_in(given))
        op = Op(name, site, [self.value_of(t, site, within) for t in tensors], within=within)
        op.numbers = tuple(item for item in given if type(item) in (int, float))
        op.from_python = not all(isinstance(item, Tensor | None) for item in given)
        if within:
            within.inputs += [v for v in op.inputs if not v.op or v.op.within is not within]
        return op, tensors, [tensor for tensor in tensors if tensor.requires_grad]

    def finish(
        self, op: Op, tensors: list[Tensor], tracked: list[Tensor], result: Any, writes: bool
    ) -> None:
        """Note what a call gave back. ``writes`` says that it changed ``result`` in place."""
        outputs = [t for t in tensors_in(result) if writes or all(t is not x for x in tensors)]
        escapes = op.name in known.ESCAPES and not isinstance(result, Tensor)
        if not outputs and not escapes:
            return
        self._add(op)
        cut = self._cutter(op) if tracked and not op.within else None
        if escapes:
            self.results[op].append(Value(op, None, cut, escaped=type(result)))
        for tensor in outputs:
            lost = tensor.is_leaf
            if writes and op.name != "detach_":
                # A write cuts only what it copies in, and does so through an alias too.
                alias = self.values.get(tensor)
                lost = any(other is not tensor for other in tracked) and (
                    lost or op.name == "data" or not torch.is_grad_enabled()
                )
                if tracked and alias and alias.cut and alias.cut.name == "data":
                    lost, cut = True, alias.cut
            value = self._make(op, tensor, cut if lost else None)
            if writes and (storage := _storage(tensor)) is not None:
                self._written[storage] = value

    def switch_grad(self, frame: FrameType) -> None:
        """Just before gradients are switched, keep the outermost line that turns them off."""
        if torch.is_grad_enabled():
            site = self._locator.site(frame)
            site = site._replace(lines=(*decorator_line(frame), *site.lines))
            # A distribution's sample method turns gradients off by itself.
            typed = site.lines and re.search(r"\b(set_grad_enabled|sample)\(", site.lines[0].text)
            self._grad_switch = Op(typed[1] if typed else "no_grad", site, [])

    def value_of(self, tensor: Tensor, site: Site, within: Op | None = None) -> Value:
        """The tensor's present value, with any step between that torch functions do not show."""
        value, storage = self.values.get(tensor), _storage(tensor)
        if value is None:
            value = self._meet(tensor, storage, site)
        if value.op and value.op.within and not within:
            function = value.op.within
            op = self._add(Op(function.name, function.site, [value], custom=True))
            value = self._make(op, tensor, None if tensor.requires_grad else function)
        write = self._written.get(storage)
        if write and write.op and (not value.op or value.op.index < write.op.index):
            value = self._make(self._add(Op("alias", write.op.site, [value, write])), tensor)
        return value

    def _meet(self, tensor: Tensor, storage: Any, site: Site) -> Value:
        """The value of a tensor that no recorded operation made."""
        origin, name = self._origins.get(tensor) or self._gathered(tensor, site)
        if not origin and (twin := self._stored.get(storage)):
            # Parameter(x), Variable(x) and as_subclass share memory with x and bypass the mode.
            op = self._add(Op("alias", site, [twin]))
            return self._make(op, tensor, op if tensor.is_leaf else None)
        if not origin and tensor.grad_fn is not None:
            if maker := self.makers.get(tensor.grad_fn._sequence_nr()):
                return self._make(maker, tensor)
            origin, self.opaque = "hidden", True
        value = Value(None, self._probe.read(tensor), origin=origin or "outside", name=name)
        self._remember(tensor, value)
        if origin == "parameter":
            self.sources[name] = value
        return value

    def _gathered(self, tensor: Tensor, site: Site) -> tuple[str, str]:
        """FSDP swaps each sharded parameter for a whole one while its module runs."""
        if isinstance(tensor, nn.Parameter):
            for path, other in self.modules[site.module].named_parameters(site.module):
                shard = self.parameters.get(clean(path)) if other is tensor else None
                if shard is not None and not is_local(shard):
                    self._origins[tensor] = ("parameter", clean(path))
                    return "parameter", clean(path)
        return "", ""

    def _enter_function(self, name: str, forward: FrameType) -> Op:
        """The autograd Function being applied. Its node was numbered just before its forward."""
        key = (id(forward), next_node_number())
        if self._function is None or self._function[0] != key:
            op = Op(name, self._locator.site(forward.f_back), [], custom=True)
            self._function = (key, self._add(op))
            self.makers.setdefault(key[1] - 1, op)
        return self._function[1]

    def _cutter(self, op: Op) -> Op:
        if torch.is_inference_mode_enabled():
            return Op("inference_mode", op.site, [])
        if torch.is_grad_enabled():
            return op
        return self._grad_switch or Op("no_grad", op.site, [])

    def _add(self, op: Op) -> Op:
        op.index = len(self.ops)
        self.ops.append(op)
        return op

    def _make(self, op: Op, tensor: Tensor, cut: Op | None = None) -> Value:
        reading = None if op.name in known.UNINITIALISED else self._probe.read(tensor)
        value = Value(op, reading, cut)
        if reading:
            op.outputs.append(reading)
        self.results[op].append(value)
        self._remember(tensor, value)
        return value

    def _remember(self, tensor: Tensor, value: Value) -> None:
        self.values[tensor] = value
        storage = _storage(tensor)
        if storage is not None and not (value.cut and self._stored.get(storage)):
            self._stored[storage] = value


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if tensor.layout == torch.strided and is_local(tensor) else None
