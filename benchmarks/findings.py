"""What a part of a benchmark has found."""

from collections.abc import Iterator

Findings = Iterator[tuple[str, bool | None]]
"""Lines to print, each with whether it meets its target, if it has one."""


def report(part: str, findings: Findings) -> bool:
    """Prints them as they come, and returns whether a target was missed."""
    missed = False
    for line, met in findings:
        verdict = {None: "", True: " [target met]", False: " [TARGET MISSED]"}[met]
        print(f"{part}: {line}{verdict}", flush=True)
        missed |= met is False
    return missed
