"""One traced step, and the questions that can be asked of it afterwards."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from grad_plugins.options import check_choice
from grad_plugins.record.findings import Cause
from grad_plugins.trace import penalty
from grad_plugins.trace.graph import Graph
from grad_plugins.trace.magnitude import Gains
from grad_plugins.trace.mode import Recorder, Shield
from grad_plugins.trace.nonfinite import Origins
from grad_plugins.trace.probe import Probe
from grad_plugins.trace.sites import Site
from grad_plugins.trace.tape import Tape
from grad_plugins.trace.zero import Blocks

TRACEABLE = ("missing", "zero", "dead_units", "nonfinite", "vanishing", "exploding", "spike")

Groups = list[tuple[tuple[str, ...], Cause | None]]


class Trace:
    """Watches one step without changing it.

    Call ``start`` before the forward pass, ``mark_loss`` before each backward pass and ``stop``
    after the last, all on one thread; then ask ``blame``. As a context manager it starts and stops.

    Args:
        model: The module whose paths the causes give.
        parameters: The parameters that may be asked about, by name.
        batch: Any nest of the step's input tensors, to tell bad data from other bad values.
    """

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], batch: Any = None
    ) -> None:
        self._probe = Probe()
        self._shield = Shield()
        self._installed = ExitStack()
        self._running = False
        self.tape = Tape(model, parameters, batch, self._probe)
        self._recorder = Recorder(self.tape, self._shield)
        self.graph = Graph(self._recorder, self._probe)
        self.blocks = Blocks(self.tape, self.graph)
        self.penalised: set[str] = set()
        """The parameters whose only gradient comes from a weight penalty in the loss."""

    @property
    def failure(self) -> str | None:
        """What went wrong in the tracing itself. After a failure no cause is given."""
        return self._shield.failure

    def start(self) -> None:
        if not self._running:
            self._running = True
            self._shield(self._installed.enter_context, self._recorder.installed())

    def mark_loss(self, loss: Tensor) -> None:
        if self._running:
            self._shield(self._watch, loss)

    def stop(self) -> None:
        self._running = False
        self._installed.close()
        self.graph.release()
        self._shield(self._probe.fetch)
        self.penalised |= self._shield(penalty.set_aside, self.tape, self.graph) or set()

    def __enter__(self) -> "Trace":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def blame(self, kind: str, names: Sequence[str]) -> Groups:
        """Split the names by what caused this kind of finding; the cause is None where unsure."""
        check_choice("kind", kind, TRACEABLE)
        if not names:
            return []
        return self._shield(self._group, kind, names) or [(tuple(names), None)]

    def _watch(self, loss: Tensor) -> None:
        # A retained graph would report this pass into the previous one's nodes.
        self.graph.release()
        self.tape.losses.append(self.tape.value_of(loss, Site()))
        self.graph.watch([loss])

    def _group(self, kind: str, names: Sequence[str]) -> Groups:
        if kind in ("vanishing", "exploding", "spike"):
            change = Gains(self.graph).steepest(names, shrinking=kind == "vanishing")
            if change or kind != "vanishing":
                return [(tuple(names), change.cause if change else None)]
            # A gradient that was vanishing may be exactly zero on this step.
        groups = defaultdict(list)
        for name in names:
            if kind == "nonfinite":
                cause = Origins(self.tape, self.graph).blame(name)
            elif kind == "dead_units":
                cause = self.blocks.dead_units(name)
            else:
                cause = self.blocks.blame(name).cause
            groups[cause].append(name)
        return self.merge(groups)

    def merge(self, groups: Mapping[Cause | None, list[str]]) -> Groups:
        """Join causes that are one operation on one line, as in a block that is used many times."""
        joined: dict[object, tuple[tuple[str, ...], Cause | None]] = {}
        for cause, names in groups.items():
            key = None
            if cause:
                # The stock layers of an nn.Sequential all share the line that calls it.
                stock = type(self.tape.modules[cause.module]).__module__.startswith("torch.")
                layer = cause.module.rpartition(".")[2] if stock else ""
                key = (cause.op, cause.filename, cause.lineno, cause.reason, layer)
            earlier, first = joined.get(key, ((), cause))
            joined[key] = ((*earlier, *names), first)
        return list(joined.values())
