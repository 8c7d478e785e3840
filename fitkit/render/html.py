"""HTML for notebooks. Users' text is always escaped, and no colours are set, so it suits light and dark themes."""

import html
from collections.abc import Mapping, Sequence

from fitkit.base.text import first_lines, shortened

_MAX_TEXT_LENGTH = 200


def escape(text: object) -> str:
    """Return `text`, shortened if it is long, as HTML that a notebook shows literally."""
    escaped = html.escape(shortened(text, _MAX_TEXT_LENGTH))
    # Notebooks typeset what lies between two dollar signs, unless each is in an element of its own.
    return escaped.replace("$", "<span>$</span>")


def html_table(header: Sequence[str], rows: Sequence[Sequence[object]], align: str = "", bold: object = None) -> str:
    """Return a table as HTML.

    Args:
        header: The names of the columns. If it is empty, the table has no header row.
        rows: The cells of each row, which are shown as text.
        align: A "<" or ">" for each of the leading columns. The other columns are aligned to the right.
        bold: The row whose first cell equals this value is shown in bold.
    """
    head = f"<thead>{_table_row(header, 'th', align)}</thead>" if header else ""
    body = "".join(_table_row(row, "td", align, is_bold=bold is not None and row[0] == bold) for row in rows)
    return f'<table style="margin:4px 0;text-align:right">{head}<tbody>{body}</tbody></table>'


def _table_row(cells: Sequence[object], tag: str, align: str, *, is_bold: bool = False) -> str:
    elements = []
    for cell, side in zip(cells, align.ljust(len(cells), ">"), strict=True):
        style = ' style="text-align:left"' if side == "<" else ""
        text = f"<b>{escape(cell)}</b>" if is_bold else escape(cell)
        elements.append(f"<{tag}{style}>{text}</{tag}>")
    return f"<tr>{''.join(elements)}</tr>"


def name_value_table(values: Mapping[str, object]) -> str:
    """Return an HTML table with a row for each name and its value. Values that are None are left out."""
    rows = [(name, value) for name, value in values.items() if value is not None]
    return html_table(header=(), rows=rows, align="<<")


def text_block(caption: str, text: str) -> str:
    """Return the first lines of a text below a caption, with their breaks and spaces kept."""
    style = "max-width:840px;margin:0 0 6px;font-family:monospace;white-space:pre-wrap;overflow-wrap:anywhere"
    body = "<br/>".join(map(escape, first_lines(text)))
    return f'<div style="opacity:.7">{escape(caption)}</div><div style="{style}">{body}</div>'


def card(title: str, remark: str = "", body: str = "") -> str:
    """Return a block with a bold title and a remark above `body`. Only `body` is taken as HTML."""
    return f'<div class="tex2jax_ignore mathjax_ignore"><div><b>{escape(title)}</b> {escape(remark)}</div>{body}</div>'
