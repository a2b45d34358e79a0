"""What a check reports."""

import sysconfig
import traceback
from pathlib import Path
from typing import Literal, NamedTuple

from backstory.errors import BackstoryError


class Finding(NamedTuple):
    """One line of the report. A `note` is worth knowing, but training copes with it."""

    name: str
    verdict: Literal["ok", "note", "FAIL"]
    text: str


def judge(name: str, fault: str | None, otherwise: str) -> Finding:
    """A failure if there is a `fault`, or else a pass."""
    return Finding(name, "ok", otherwise) if fault is None else Finding(name, "FAIL", fault)


def all_passed(findings: list[Finding]) -> bool:
    """Whether none is a failure."""
    return all(finding.verdict != "FAIL" for finding in findings)


def raised(error: Exception) -> str:
    """An exception in one sentence, with the last line of the user's code that it passed."""
    text = str(error).strip().partition("\n")[0][:400].removesuffix(".")
    if isinstance(error, BackstoryError):
        return f"{text}."
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    known = (*libraries, str(Path(__file__).parents[2]), "<")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(known)
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {text}".removesuffix(": ") + f"{place}."
