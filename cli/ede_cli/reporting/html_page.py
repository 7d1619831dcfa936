"""Renders self-contained HTML pages, with no scripts or external resources, and the `Comparison` page."""

import base64
from html import escape

from matplotlib.figure import Figure

from ede_cli.reporting import charts
from ede_cli.reporting.comparison import (
    collect_notes,
    format_recommendation,
    format_result_rows,
    format_setup,
)
from ede_cli.reporting.terminal import escape_control_characters
from ede_converters.compare import Comparison

_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; }
main { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; }
h2 { font-size: 1.2rem; margin: 2.5rem 0 0.25rem; }
p, li { color: #46505e; margin: 0.25rem 0; }
img { width: 100%; margin-top: 0.75rem; }
.results { overflow-x: auto; margin: 1.5rem 0; font-size: 0.875rem; overflow-wrap: normal; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.6rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #dde1e7; }
thead th { border-bottom: 2px solid #1c2430; }
th:first-child { text-align: left; }
</style>"""

_SECTIONS = (
    (
        "Trade-off",
        "Each rule from its safest setting to its fastest, on the measured rows. A flip is a decision that "
        "differs from the full model's. The dot is the setting that calibration chose.",
        charts.plot_trade_off,
    ),
    (
        "Where rows exit",
        "The share of rows that stopped at each stage. Rows that never exit count at the last.",
        charts.plot_exit_stages,
    ),
    (
        "Sample rows",
        "Above, the score of a few rows as the stages run in the model's order. Below, the posterior "
        "that the ede rule gives each row, with a dot where it exits.",
        charts.plot_trajectories,
    ),
)


def render_html_report(comparison: Comparison, model_name: str) -> str:
    lines = [
        *map(render_paragraph, format_setup(comparison).split("\n")),
        render_table(format_result_rows(comparison)),
        f"<ul>{_wrap_in_tags('li', collect_notes(comparison))}</ul>",
        render_paragraph(format_recommendation(comparison)),
    ]
    for name, caption, plot_figure in _SECTIONS:
        if (figure := plot_figure(comparison)) is not None:
            lines.append(render_chart(name, caption, figure))
    return render_page(f"Early exit for {model_name}", lines)


def render_page(title: str, html_lines: list[str]) -> str:
    title = _escape_text(title)
    head = f'<!doctype html>\n<html lang="en">\n<head>\n{_HEAD}\n<title>{title}</title>\n</head>'
    return "\n".join([head, "<body><main>", f"<h1>{title}</h1>", *html_lines, "</main></body>\n</html>\n"])


def render_paragraph(text: str) -> str:
    return _wrap_in_tags("p", [text])


def render_table(rows: list[list[str]]) -> str:
    """Render `rows` as a table. The first row and the first column are headers."""
    header, *body = rows
    lines = [
        f'<div class="results"><table>\n<thead><tr>{_wrap_in_tags("th", header)}</tr></thead>\n<tbody>',
        *(f"<tr>{_wrap_in_tags('th', row[:1])}{_wrap_in_tags('td', row[1:])}</tr>" for row in body),
        "</tbody>\n</table></div>",
    ]
    return "\n".join(lines)


def render_chart(title: str, caption: str, figure: Figure) -> str:
    # An SVG in an <img> cannot run scripts, and its element ids cannot collide.
    encoded_svg = base64.b64encode(charts.render_svg(figure)).decode()
    image = f'<img alt="Chart: {_escape_text(title)}" src="data:image/svg+xml;base64,{encoded_svg}">'
    return "\n".join([_wrap_in_tags("h2", [title]), render_paragraph(caption), image])


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


def _wrap_in_tags(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{_escape_text(text)}</{tag}>" for text in texts)
