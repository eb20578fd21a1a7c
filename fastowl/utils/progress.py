"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


@contextmanager
def show_progress_bar(title: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Display a progress bar for the duration of the context.

    Args:
        title: The label of the bar.
        total: The number of steps. With 0, no bar is displayed.
        show: Whether to display the bar. With None, only a terminal gets one.

    Yields:
        A function that advances the bar by a number of steps.
    """
    console = Console(stderr=True)
    if not total or not (console.is_terminal if show is None else show):
        yield lambda step_count: None
        return
    with progress.Progress(
        progress.TextColumn("{task.description:<28}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task(title, total=total)
        yield lambda step_count: display.advance(task, step_count)
