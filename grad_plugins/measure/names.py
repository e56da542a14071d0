"""Names as the user wrote them."""

_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def clean(name: str) -> str:
    """Drop the path segments that ``torch.compile``, FSDP and checkpointing wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
