"""Shows downloads and loading: as a bar on a terminal, and as a line now and then in a log. No torch."""

import sys
import time
from typing import Any

from tqdm.auto import tqdm

DELAY_S = 2.0  # quicker work, such as finding a file in the cache, shows nothing
LOG_INTERVAL_S = 5.0


class ProgressBar(tqdm):
    num_updates = 0  # of all bars in this process, which tells a slow start from one that hangs

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub's own addition
        self.next_line_at = time.monotonic() + DELAY_S
        self.has_logged = False
        self.is_log = not sys.stderr.isatty()
        if self.is_log:
            options.update(bar_format="{desc}: {n_fmt} of {total_fmt} [{elapsed}, {rate_fmt}]", leave=False, position=0)
        options.update(delay=DELAY_S, disable=False)
        super().__init__(*args, **options)

    def update(self, n: Any = 1) -> bool | None:
        ProgressBar.num_updates += 1
        return super().update(n)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if not self.is_log:
            return super().display(msg, pos)
        is_closing = msg == ""  # tqdm clears a bar that it does not leave
        is_due = (is_closing and self.has_logged) or time.monotonic() >= self.next_line_at
        if is_due and self.unit == "B" and self.n:
            self.has_logged, self.next_line_at = True, time.monotonic() + LOG_INTERVAL_S
            print(self, file=sys.stderr, flush=True)
        return False
