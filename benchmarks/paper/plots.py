"""Plot styling shared by the figures."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

COLOURS = {"full": "black", "EDE": "C0", "ranked": "C1", "CCAL": "C2", "DBP": "C3", "SPRT": "C4"}
COLOURS["truncation"] = "grey"


def get_line_style(method: str) -> dict[str, Any]:
    """Return Matplotlib line options. A variant, such as "DBP, two-sided", is dashed."""
    name, _, variant = method.partition(", ")
    return {"label": method, "color": COLOURS[name], "linestyle": "--" if variant else "-", "linewidth": 1.4}


def create_panels(column_count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, 4), layout="constrained")
    row = list(figure.subplots(1, column_count, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e9ee")
        axes.set_axisbelow(True)
    return figure, row


def set_log_scale(axes: Axes, axis_name: str) -> None:
    axes.set(**{f"{axis_name}scale": "log"})
    getattr(axes, f"{axis_name}axis").set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:,g}"),
        minor_formatter=NullFormatter(),
    )


def save_figure(figure: Figure, path: Path) -> None:
    """Save `figure` with the first panel's legend on the right."""
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90, metadata={"Software": None})
