"""Where an operation was called: the user's lines and the module, read off the Python stack."""

import inspect
import linecache
import sysconfig
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd import Function

from grad_plugins.record.findings import Cause

# Known by name as well as by folder, since any of them may be an editable install.
_FRAMEWORKS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"}
    | {"fastai", "fastcore", "grad_plugins"}
)
_MODULE_CALL = nn.Module._call_impl.__code__


class Line(NamedTuple):
    filename: str
    lineno: int
    function: str

    @classmethod
    def of(cls, code: CodeType, lineno: int) -> "Line":
        return cls(code.co_filename, lineno, getattr(code, "co_qualname", code.co_name))

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()


class Site(NamedTuple):
    """A module's path, and the user's lines on the stack, innermost first."""

    module: str = ""
    lines: tuple[Line, ...] = ()

    def cause(self, op: str, reason: str) -> Cause:
        if not self.lines:
            return Cause(op, self.module, reason=reason)
        line = self.lines[0]
        return Cause(op, self.module, line.filename, line.lineno, line.function, line.text, reason)


@cache
def is_users(filename: str, module_name: str) -> bool:
    """Whether code is the user's own, and not Python's or an installed library's."""
    path = PurePath(filename)
    return not (
        module_name.partition(".")[0] in _FRAMEWORKS
        or filename.startswith("<frozen")
        or {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
    )


class Locator:
    """Reads sites off the stack. That needs no module hooks, which switch off fused kernels."""

    def __init__(self, paths: dict[int, str]) -> None:
        self._paths = paths
        self._forwards: dict[CodeType, str] = {}
        kinds = [Function]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if code := getattr(inspect.unwrap(kind.forward), "__code__", None):
                self._forwards.setdefault(code, kind.__name__)

    def site(self, frame: FrameType | None) -> Site:
        module, nearest = None, None
        lines = []
        while frame is not None:
            code = frame.f_code
            if code is _MODULE_CALL:
                if module is None:
                    module = self._paths.get(id(frame.f_locals["self"]))
            elif is_users(code.co_filename, name := frame.f_globals.get("__name__") or ""):
                lines.append(Line.of(code, frame.f_lineno))
            elif nearest is None and not name.startswith(("torch.", "grad_plugins.")):
                nearest = Line.of(code, frame.f_lineno)
            frame = frame.f_back
        # A project that is itself installed has no line outside the libraries' folders.
        return Site(module or "", tuple(lines or filter(None, [nearest])))

    def function(self, frame: FrameType | None) -> tuple[str, FrameType] | None:
        """The outermost autograd Function whose forward is running: its name and frame."""
        found = None
        # Forward-mode differentiation is off in there, so elsewhere the search can be spared.
        while frame is not None and not torch._C._is_fwd_grad_enabled():
            if name := self._forwards.get(frame.f_code):
                found = ("checkpoint" if name == "CheckpointFunction" else name, frame)
            frame = frame.f_back
        return found


def decorator_line(frame: FrameType | None) -> tuple[Line, ...]:
    """The user's ``@torch.no_grad()`` line, if this frame is that decorator's work."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        if frame.f_code.co_name == "decorate_context":
            func = frame.f_locals["func"]
            code = getattr(func, "__code__", None)
            if code and is_users(code.co_filename, func.__module__ or ""):
                return (Line.of(code, code.co_firstlineno),)
        frame = frame.f_back
    return ()
