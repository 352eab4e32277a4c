"""HTML in which text cannot become markup.

Only this module makes an `Html`, and it escapes every string that it is given. An `Html` is not a string, so it cannot
be glued to one by mistake.
"""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeAlias

from compiler.wording import plain

# Read with the code, so that a worker never mixes two releases.
_STYLE = Path(__file__).with_name("style.css").read_text("utf-8")
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(?:[µm]s|[KM]iB|B)\b)")


class Html:
    __slots__ = ("_source",)
    _source: str


Content: TypeAlias = "Html | str | Iterable[Content] | None"


def tag(element: str, /, *content: Content, **attributes: str | float | None) -> Html:
    """A float attribute is a share, written as a percentage. One that is None or False is left out.

    `class_` gives `class`, and `aria_label` gives `aria-label`.
    """
    source = "<" + element
    for name, value in attributes.items():
        if isinstance(value, float):
            source += f'{_attribute(name)}="{value * 100:.3f}%"'
        elif isinstance(value, str):
            source += f'{_attribute(name)}="{_escaped(value)}"'
        elif value is not None and value is not False:
            source += _attribute(name) if value is True else f'{_attribute(name)}="{value:d}"'
    if element == "meta":
        return _trusted(source + ">")
    return _trusted(f"{source}>{_rendered(content) if content else ''}</{element}>")


def prose(text: str) -> Html:
    """No line ends between a figure and its unit."""
    return _trusted(_BEFORE_A_UNIT.sub("&nbsp;", _escaped(text)))


def tooltip(*lines: str) -> Html:
    """For a shape in an SVG."""
    return _trusted("<title>" + "\n".join(map(_escaped, filter(None, lines))) + "</title>")


def stylesheet() -> Html:
    return _trusted(f"<style>\n{_STYLE}</style>")


def to_document(root: Html) -> bytes:
    return f"<!DOCTYPE html>\n{root._source}\n".encode()


def _rendered(content: Iterable[Content]) -> str:
    source = ""
    for each in content:
        if isinstance(each, str):
            source += _escaped(each)
        elif isinstance(each, Html):
            source += each._source
        elif each is not None:
            source += _rendered(each)
    return source


@lru_cache(maxsize=1024)  # most strings are the same few classes and labels
def _escaped(text: str) -> str:
    """Enough for text and for attributes in double quotes. Importing `html` for this would load all its entities."""
    return plain(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;")


@cache
def _attribute(name: str) -> str:
    return " " + name.rstrip("_").replace("_", "-")


def _trusted(source: str) -> Html:
    html = Html()
    html._source = source
    return html
