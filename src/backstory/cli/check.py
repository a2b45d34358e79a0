"""The command `backstory check`."""

import textwrap

from backstory.cli.flags import NO_FLAGS, SettingFlags, Source, settings_from
from backstory.cli.terminal import reserved_stdout, write_line
from backstory.errors import InputError, RunError


def check(source: Source = None, /, *, flags: SettingFlags = NO_FLAGS) -> None:
    """Test an env and a model for faults that would spoil training."""
    settings = settings_from(source, flags)
    if settings.env is None and None in (settings.observation_space, settings.action_space):
        raise InputError("env is not set: give --env, a settings file, or a preset")
    from backstory.tools.check import check_all

    failed = 0
    with reserved_stdout() as results:
        lines: list[str] = []
        try:
            for title, findings in check_all(settings):
                lines.append(title)
                for name, verdict, text in findings:
                    failed += verdict == "FAIL"
                    start = f"  {verdict:<6}{name:<15}"
                    lines += textwrap.wrap(
                        text,
                        100,
                        initial_indent=start,
                        subsequent_indent=" " * len(start),
                        break_long_words=False,
                        break_on_hyphens=False,
                    )
        finally:
            if lines:
                write_line(results, "\n".join(lines))
        if failed:
            raise RunError(f"{failed} {'check' if failed == 1 else 'checks'} failed")
        write_line(results, "All checks passed.")
