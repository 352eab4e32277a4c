"""A result in a few lines: the verdict and the advice of report.html. Only a terminal gets colour and wrapping."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from app.terminal import complain
from compiler.report.verdict import judge
from worker.text import printable

_STYLES = {"good": "1;32", "caution": "1;33", "bad": "1;31", "strong": "1", "faint": "2"}
_WIDEST = 120


def print_summary(summary: Mapping[str, Any], warnings: Iterable[str] = (), closing: str = "") -> None:
    """Warnings go to standard error. `closing` is the last line, which says where the files are."""
    for warning in warnings:
        complain("warning", warning)
    verdict = judge(summary)
    lines = [_styled(verdict.tone, line) for line in _wrapped(verdict.headline)]
    for figure in verdict.figures:
        value, note = _styled("strong", printable(figure.value)), _styled("faint", printable(figure.note))
        lines.append(f"  {figure.label:<14}{value}  {note}")
    for title, sentences in (("Not met", verdict.unmet), ("Advice", summary.get("advice", ()))):
        if sentences:
            lines.append(_styled("strong", f"{title}:"))
            lines += [line for sentence in sentences for line in _wrapped(sentence, "  - ")]
    print(*lines, *([printable(closing)] if closing else []), sep="\n", flush=True)


def _wrapped(text: str, bullet: str = "") -> list[str]:
    if not sys.stdout.isatty():
        return [bullet + printable(text)]
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    indent = " " * len(bullet)
    return textwrap.wrap(
        printable(text), width, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
    )


def _styled(style: str, text: str) -> str:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if has_colour else text
