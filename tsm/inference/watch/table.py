"""Shows the cameras on a terminal."""

import sys
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tsm.inference.watch.watch import Watch

COLOURS = {"connecting": "yellow", "offline": "red", "online": "green"}


def showing(watch: Watch) -> AbstractContextManager[object]:
    """Keeps the table below all that is printed, if stderr is a terminal."""
    if not (console := Console(stderr=True, soft_wrap=True)).is_terminal:
        return nullcontext()
    return Live(
        console=console,
        get_renderable=lambda: table(watch),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )


def table(watch: Watch) -> Table:
    """Those that need attention come first, as the screen may not hold all."""
    caption = f"Not confirmed by the webhook: {watch.undelivered}" if watch.undelivered else None
    shown = Table("Camera", "State", box=None, caption=caption)
    for heading in "Steps", "Dropped", "Damaged", "Delay":
        shown.add_column(heading, justify="right")
    shown.add_column("Now")
    for row in sorted(watch.status(), key=lambda c: (c["state"] == "online", not c["events"])):
        shown.add_row(
            Text(row["source"]),
            Text(row["state"], COLOURS[row["state"]]),
            *(str(row[name]) for name in ("steps", "dropped", "damaged")),
            f"{row['delay']:.2f} s" if row["state"] == "online" else "",
            Text(row["reason"] or ", ".join(row["events"])),
        )
    return shown
