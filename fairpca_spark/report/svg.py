"""Matplotlib figures as inline SVG whose text stays text, so that the browser's fonts draw every script."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fairpca",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9099",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 7),
    "grid.color": "#e6e8eb",
    "xtick.color": "#454b54",
    "ytick.color": "#454b54",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def save_figure(draw: Callable[[], Figure], target: Any, **options: Any) -> None:
    """Save the result of `draw` to `target` in the report's style, ignoring the user's matplotlibrc."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # In SVG, matplotlib's own font only measures the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        draw().savefig(target, **options)


def render_svg(draw: Callable[[], Figure]) -> Markup:
    document = io.StringIO()
    save_figure(draw, document, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    root, _, content = document.getvalue().partition("<svg")[2].partition(">")
    view_box = root.partition('viewBox="')[2].partition('"')[0]
    # Every figure numbers its parts from 1, and ids must be unique in a page.
    content = re.sub(r'<g id="[^"]*"', "<g", content)
    return Markup(f'<svg viewBox="{view_box}">{content}')
