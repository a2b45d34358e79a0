"""What reaches the terminal: errors, warnings and progress."""

import io
import os
import subprocess
import sys
import warnings

import pytest
from rich.cells import cell_len

from backstory import PPO
from backstory.cli.app import COMMANDS
from backstory.cli.dashboard import Dashboard, sparkline
from backstory.cli.progress import report_line
from backstory.cli.terminal import PlainConsole
from backstory.errors import BackstoryWarning, RunError

REPORT = {
    "iteration": 3,
    "env_steps": 6144,
    "return_mean": -212.345,
    "length_mean": None,
    "steps_per_second": 41234.5678,
    "value_loss": 0.000012345,
    "actor_learner_gap": 2.4e-7,
}


@pytest.fixture
def run_body(run, monkeypatch):
    def run_body(body):
        monkeypatch.setitem(COMMANDS, "body", body)
        return run("body")

    return run_body


def test_a_run_error_is_one_line_and_status_1(run_body):
    def body():
        raise RunError("the disk is full")

    assert run_body(body) == (1, "", "error: the disk is full\n")


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_exception_in_the_users_code_keeps_its_traceback(run_body, wrapped):
    def body():
        try:
            raise BrokenPipeError("the simulator hung up")
        except OSError as error:
            if wrapped:
                raise RunError("env 0 failed") from error
            raise

    status, _, err = run_body(body)
    assert status == 1
    assert "Traceback" in err
    assert "BrokenPipeError: the simulator hung up" in err
    assert err.endswith("error: env 0 failed\n") == wrapped


def test_a_warning_is_one_plain_line(run_body):
    def body():
        warnings.warn("look\nhere", BackstoryWarning, stacklevel=1)

    assert run_body(body) == (0, "", "warning: look here\n")


def test_users_text_stays_text(run):
    err = run("train", "[bold]a\x1b[2J\udcff.toml").err
    assert err.startswith("error: [bold]a\\x1b[2J\\udcff.toml: ")


def test_help_into_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "backstory", "train", "--help"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_report_as_a_line():
    assert report_line(REPORT) == (
        "iteration=3 env_steps=6144 return_mean=-212.3 length_mean=null steps_per_second=41235 "
        "value_loss=1.234e-05 actor_learner_gap=2.4e-07"
    )


def test_sparklines():
    assert sparkline(range(8), 20) == ["▁▂▃▄▅▆▇█"]
    assert sparkline([0, 0, 6, 8, 15, 15], 3, rows=2) == ["  █", "▁██"]
    assert sparkline([5, 5], 9) == ["▁▁"]
    assert sparkline([], 9) == [""]


@pytest.mark.parametrize("width", [5, 40, 80])
def test_the_panel_fits_and_shows_names_as_text(width):
    console = PlainConsole(io.StringIO())
    console.width = width
    settings = PPO(env="[red]a\x1b[2J", stop_return=-200, max_steps=10_000)
    with Dashboard(console, settings) as dashboard:
        for value in (None, -900.0, float("nan"), -212.345):
            dashboard.show({**REPORT, "return_mean": value})
    text = console.file.getvalue()
    assert max(map(cell_len, text.splitlines())) <= width
    if width == 80:
        for part in ("[red]a\\x1b[2J", "-212.3 / -200", "6,144 / 10,000", "41,235", "2.4e-07"):
            assert part in text
