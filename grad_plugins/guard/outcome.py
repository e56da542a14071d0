"""What became of a bad update, in words."""

from collections.abc import Sequence

from grad_plugins.guard.policy import Policy, Verdict
from grad_plugins.record.names import describe


def outcome(
    policy: Policy,
    event: str | None,
    verdict: Verdict,
    too_late: str | None,
    left_out: Sequence[str],
) -> str:
    """``too_late`` is why no veto was possible; ``left_out`` are buffers that have no copy."""
    if event == "ruined":
        return "The weights are already not finite, and cannot be saved by a veto."
    if too_late:
        return f"The update could not be vetoed, because {too_late}."
    if not verdict.skip:
        return "The update was not vetoed, since neither stop_on nor skip_on has 'nonfinite'."
    text = "The update was dropped, so the weights and the optimizer's state are as before it."
    if verdict.stop and verdict.kind in policy.skip_on and event == verdict.kind:
        text += " That is more in a row than max_consecutive_skips allows."
    if left_out:
        text += f" These buffers were too large to put back: {describe(left_out, [''], most=20)}."
    return text
