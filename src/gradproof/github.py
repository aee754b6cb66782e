"""Annotations and the job summary on GitHub Actions. Users' text is escaped, so that it stays text."""

import os
import re
from pathlib import Path
from typing import Literal

Level = Literal["error", "warning"]

_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = {**_MESSAGE, **str.maketrans({":": "%3A", ",": "%2C"})}
# An underscore inside a word and a colon before a space mean nothing to Markdown.
_MARKUP = re.compile(r"[#$&*<>@\[\\\]`|~]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)")


def is_running() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def annotation(level: Level, title: str, message: str, file: Path | None = None, line: int | None = None) -> str:
    """The line that makes the runner show `message`, beside `file` where that is in the repository.

    >>> annotation("error", "a, b", "100%\\nwrong")
    '::error title=a%2C b::100%25%0Awrong'
    """
    properties = {"title": title}
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", "")).resolve()
    if file and file.resolve().is_relative_to(workspace):
        properties["file"] = file.resolve().relative_to(workspace).as_posix()
        if line:
            properties["line"] = str(line)
    listed = ",".join(f"{name}={value.translate(_PROPERTY)}" for name, value in properties.items())
    return f"::{level} {listed}::{message.translate(_MESSAGE)}"


def escape(text: str) -> str:
    """One line of text that Markdown shows as it is."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def add_to_summary(markdown: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{markdown}\n")
