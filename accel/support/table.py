"""Tables for a terminal and for a notebook. A cell is always text, never markup."""

from __future__ import annotations

import html
from collections.abc import Collection, Sequence
from dataclasses import dataclass

# Without these classes, a notebook typesets whatever lies between two dollar signs.
HTML_START = '<div class="tex2jax_ignore mathjax_ignore">'


def cell(value: object, spec: str = "") -> str:
    """Format a value, with a dash for one that is missing."""
    return "-" if value is None else format(value, spec)


@dataclass(frozen=True, repr=False)
class Table:
    """Shows itself as aligned text or, in a notebook, as HTML."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Collection[str] = ()  # The columns that hold numbers, by their headers.
    title: str = ""
    notes: Sequence[str] = ()  # Lines under the table.

    def __repr__(self) -> str:
        rows = [[one_line(text) for text in row] for row in [self.header, *self.rows]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if name in self.right else str.ljust for name in self.header]
        lines = [
            "  ".join(pads[n](text, widths[n]) for n, text in enumerate(row)).rstrip()
            for row in rows
        ]
        title = [one_line(self.title)] if self.title else []
        return "\n".join([*title, *lines, *map(one_line, self.notes)])

    def _repr_html_(self) -> str:
        # Notebooks align cells to the right unless they are told otherwise.
        left = ' style="text-align: left"'
        styles = [left if self.right and name not in self.right else "" for name in self.header]

        def line(tag: str, row: Sequence[str]) -> str:
            cells = zip(styles, map(_escaped, row), strict=True)
            return f"<tr>{''.join(f'<{tag}{style}>{text}</{tag}>' for style, text in cells)}</tr>"

        title = f"<p><b>{_escaped(self.title)}</b></p>" if self.title else ""
        body = "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<div>{_escaped(note)}</div>" for note in self.notes)
        return (
            f"{HTML_START}{title}<table>"
            f"<thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )


def one_line(text: str) -> str:
    """A line break would tear the table, and an escape sequence would command the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _escaped(text: str) -> str:
    return html.escape(one_line(text))
