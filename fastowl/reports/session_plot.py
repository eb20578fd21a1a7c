"""The plot of a benchmark's accuracy by session. It needs matplotlib."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastowl.evaluation.aggregation import ScoreRecord
from fastowl.utils.files import open_atomic

_PANEL_SIZE_INCHES = (8.0, 4.5)
# Their number is coprime to that of the default colors, so 70 curves are distinct.
_MARKERS = "osD^vPX"


def draw_session_plot(records: Iterable[ScoreRecord], subtitle: str) -> Figure:
    """Draw one panel per benchmark, with each method's mean and a band of one standard deviation.

    Args:
        records: The scores. Only the metric `all` of each session is drawn.
        subtitle: Follows the benchmark's name in each title.
    """
    panels: dict[str, dict[str, list[ScoreRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record.metric == "all":
            panels[record.benchmark][record.method].append(record)
    width, height = _PANEL_SIZE_INCHES
    figure = Figure((width, height * len(panels)), dpi=150, layout="constrained")
    for index, (benchmark, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(len(panels), 1, index + 1)
        for marker, points in zip(cycle(_MARKERS), curves.values()):
            sessions, means, stds = np.array(
                [(x.session, x.scores.mean, x.scores.std) for x in points]
            ).T
            (line,) = axes.plot(sessions, means, marker=marker)
            axes.fill_between(
                sessions, means - stds, means + stds, color=line.get_color(), alpha=0.2, linewidth=0
            )
        axes.set_title(f"{benchmark}, {subtitle}", parse_math=False)
        axes.set(xlabel="Session", ylabel="Accuracy on all classes so far (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        legend = axes.legend(axes.lines, curves, loc="upper left", bbox_to_anchor=(1, 1))
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def write_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `path` names."""
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
