"""Shows every torch function call to a tape, and leaves the calls themselves as they are."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import nn, overrides

from grad_plugins.trace import operations as known
from grad_plugins.trace.tape import Op, Tape, next_node_number

T = TypeVar("T")

# In evaluation these use fused kernels, whose last bits differ, unless a mode is active.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Shield:
    """Runs our own code inside the user's step: unseen by modes and subclasses, never raising."""

    def __init__(self) -> None:
        self.failure: str | None = None

    def __call__(self, work: Callable[..., T], *args: Any) -> T | None:
        if self.failure is None:
            try:
                with torch._C.DisableTorchFunction():
                    return work(*args)
            except Exception as error:
                self.failure = f"{type(error).__name__}: {error}"
        return None


class Recorder(overrides.TorchFunctionMode):
    def __init__(self, tape: Tape, shield: Shield) -> None:
        super().__init__()
        self.tape = tape
        self.shield = shield

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, writes = self.shield(known.identify, func) or ("", False)
        if name == "_set_grad_enabled":
            self.shield(self.tape.switch_grad, sys._getframe(1))
        elif name and not torch._C._are_functorch_transforms_active():
            return self._record(name, writes, func, args, kwargs)
        return func(*args, **kwargs)

    def _record(
        self, name: str, writes: bool, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        first = self.shield(self.tape.begin, name, args, kwargs, sys._getframe(2))
        number = next_node_number()
        result = func(*args, **kwargs)
        if first:
            changed = args[0] if writes and args else result
            writes = writes or kwargs.get("inplace") is True or kwargs.get("out") is not None
            self.shield(self._annotate, first[0], number, args, kwargs)
            self.shield(self.tape.finish, *first, changed, writes)
        return result

    def _annotate(self, op: Op, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tape.makers.update(dict.fromkeys(range(number, next_node_number()), op))
        if op.name in known.SOFTMAXES or op.name in known.NORMS:
            op.single = known.spans_one_element(op.name, args, kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for kind in _FUSED:
                stack.callback(setattr, kind, "forward", kind.forward)
                kind.forward = self._keeping_fused(kind.forward)  # type: ignore[method-assign]
            stack.enter_context(self.active())
            yield

    @contextmanager
    def active(self) -> Iterator[None]:
        """Like ``with self``, but other modes may be entered or left in between."""
        modes = overrides._get_current_function_mode_stack()
        # At the bottom, since a mode that was entered earlier leaves by popping the top.
        # ``torch.set_default_device`` insists on that place for itself.
        floor = int(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) in modes)
        _set_modes([*modes[:floor], self, *(mode for mode in modes[floor:] if mode is not self)])
        try:
            yield
        finally:
            _set_modes([m for m in overrides._get_current_function_mode_stack() if m is not self])

    def _keeping_fused(self, forward: Callable[..., Any]) -> Any:
        """Record a module that may take its fused path as one operation, with the mode off."""

        @wraps(forward)
        def wrapper(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            modes = overrides._get_current_function_mode_stack()
            weights = list(module.parameters())
            learning = torch.is_grad_enabled() and all(w.requires_grad for w in weights)
            if module.training or learning or self not in modes:
                return forward(module, *args, **kwargs)

            def call(*_: Any) -> Any:
                return forward(module, *args, **kwargs)

            _set_modes([mode for mode in modes if mode is not self])
            try:
                return self._record(type(module).__name__, False, call, (args, kwargs, weights), {})
            finally:
                _set_modes(modes)

        return wrapper


def _set_modes(modes: list[overrides.TorchFunctionMode]) -> None:
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
