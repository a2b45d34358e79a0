"""The manual's pages, and the fenced blocks in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    """A fenced block. `span` is where its text lies in the page, and `line` is its first line."""

    language: str
    text: str
    span: tuple[int, int]
    line: int

    @property
    def file_name(self) -> str | None:
        """The file that it shows, if its first line is a comment such as `# maze.toml`."""
        match = re.match(r"# ([\w-]+\.\w+)\n", self.text)
        return match[1] if match else None

    def commands(self) -> list[list[str]]:
        """The arguments of each of its shell lines that calls `backstory`."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        calls = [line for line in lines if re.match(r"(\.venv/bin/)?backstory ", line)]
        return [shlex.split(line, comments=True)[1:] for line in calls]


def blocks(page: str) -> list[Block]:
    """The fenced blocks of a page's text."""
    return [
        Block(match[1], match[2], match.span(2), page.count("\n", 0, match.start(2)) + 1)
        for match in FENCED.finditer(page)
    ]
