"""Words a syntax error in a settings file, with its line and its likely cause."""

import re

from backstory.errors import InputError

# What a parser says of these does not lead to the cause, and some of them cannot be seen.
_CAUSES = {
    "[\u00a0\u2007\u202f]": "it has a no-break space; type a plain one",
    "[\u2018\u2019\u201c\u201d]": "it has curly quotes; type straight ones",
    "^```": "remove the Markdown fence",
    r"^[}\]]": "look for a stray comma before it",
    "^(//|/\\*)": "only TOML and YAML have comments, which start with #",
}


def syntax_error(text: str, line: int, problem: str) -> InputError:
    """The error for a `problem` on a `line` of `text`, counted from 1."""
    shown = "".join(text.split("\n")[line - 1 : line]).strip(" \t")
    quote = f": {shown!r}" if 0 < len(shown) <= 200 else ""
    causes = "".join(f"; {cause}" for sign, cause in _CAUSES.items() if re.search(sign, shown))
    return InputError(f"line {line}: {problem}{quote}{causes}")
