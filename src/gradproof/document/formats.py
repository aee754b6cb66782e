"""A document as one piece of text that refers to no other file."""

from collections.abc import Callable
from functools import partial

from .html import page
from .latex import latex
from .markdown import markdown
from .model import Document
from .terminal import terminal

FORMATS: dict[str, Callable[[Document], str]] = {
    "text": terminal,
    "markdown": partial(markdown, figures=False),
    "html": page,
    "latex": latex,
}
