"""Runs every Python block of the README and the docs, a page at a time."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from learners import learner
from runs import Module, Net, batches, in_loop, loader

from grad_plugins.options import KINDS, Options, Thresholds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page):
    data = batches(12)
    names = {"torch": torch, "F": F, "model": Net(), "module": Module(), "loader": loader(data)}
    names |= {"dls": learner(data).dls, "record": in_loop(Net(), data), "__name__": "page"}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert any(getattr(v, "__module__", "").startswith("grad_plugins") for v in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor


def test_every_option_threshold_and_kind_is_documented():
    options, findings = ((ROOT / f"docs/{name}.md").read_text() for name in ("options", "findings"))
    assert all(f"`{item.name}`" in options for item in fields(Options))
    assert all(f"`{item.name}`" in findings for item in fields(Thresholds))
    assert all(f"### {kind}\n" in findings for kind in KINDS)
