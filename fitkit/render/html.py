"""HTML for notebooks, in which users' text stays text. It sets no colours, so it suits light and dark themes."""

import html
from collections.abc import Mapping, Sequence

from fitkit.base.text import shortened

_LONGEST_TEXT = 200


def escape(text: object) -> str:
    """A dollar sign gets an element of its own, since notebooks typeset what lies between two of them."""
    return html.escape(shortened(text, _LONGEST_TEXT)).replace("$", "<span>$</span>")


def html_table(header: Sequence[str], rows: Sequence[Sequence[object]], align: str = "", bold: object = None) -> str:
    """`align` has a "<" for each column on the left. The row whose first cell is `bold` stands out."""

    def line(cells: Sequence[object], tag: str, is_bold: bool = False) -> str:
        sides = (' style="text-align:left"' if side == "<" else "" for side in align.ljust(len(cells), ">"))
        texts = (f"<b>{escape(cell)}</b>" if is_bold else escape(cell) for cell in cells)
        return (
            "<tr>" + "".join(f"<{tag}{side}>{text}</{tag}>" for side, text in zip(sides, texts, strict=True)) + "</tr>"
        )

    head = f"<thead>{line(header, 'th')}</thead>" if header else ""
    body = "".join(line(row, "td", bold is not None and row[0] == bold) for row in rows)
    return f'<table style="margin:4px 0;text-align:right">{head}<tbody>{body}</tbody></table>'


def card(title: str, remark: str = "", body: str = "") -> str:
    """`body` is HTML already."""
    return f'<div class="tex2jax_ignore mathjax_ignore"><div><b>{escape(title)}</b> {escape(remark)}</div>{body}</div>'


def name_value_table(values: Mapping[str, object]) -> str:
    return html_table((), [(name, value) for name, value in values.items() if value is not None], "<<")
