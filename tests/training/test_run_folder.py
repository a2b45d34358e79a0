import json
import math
import shutil

import numpy as np
import pytest

from backstory.data.steps import Episode
from backstory.errors import BackstoryWarning, InputError
from backstory.settings import PPO
from backstory.settings.catalogue import from_mapping
from backstory.training import checkpoint
from backstory.training.run_folder import RunFolder, open_checkpoint

LOGS = ("metrics.jsonl", "monitor.csv")


def advance(folder, *iterations, save=False):
    for n in iterations:
        folder.write_episodes([Episode(n, 10), Episode(n + 0.5, 20)], seconds=n)
        folder.write_report({"iteration": n})
        if save:
            folder.save({"n": n}, env_steps=100 * n, keep=3)


def resume(path):
    tree, folder = open_checkpoint(path)
    return RunFolder.reopen(folder, {"seed": 1}, tree["folder"])


def logged(path):
    reports = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
    first, header, *rows = (path / "monitor.csv").read_text().splitlines()
    assert json.loads(first[1:])["env_id"] == "Pole" and header == "r,l,t"
    return [report["iteration"] for report in reports], [float(row.split(",")[0]) for row in rows]


def snapshot(path):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in path.rglob("*") if p.is_file()}


@pytest.fixture
def run(tmp_path):
    """A finished run, with checkpoints after iterations 1 and 2, and logs up to 3."""
    folder = RunFolder.create(tmp_path / "runs" / "a", {"seed": 0}, "Pole")
    advance(folder, 1, 2, save=True)
    advance(folder, 3)
    folder.close()
    return folder.path


def test_settings_stay_a_settings_file(tmp_path):
    settings = PPO(env="CartPole-v1", seq_len=8).to_dict()
    RunFolder.create(tmp_path, settings, "CartPole-v1").close()
    assert from_mapping(json.loads((tmp_path / "settings.json").read_text())).to_dict() == settings


def test_reports_are_strict_json_and_readable_at_once(tmp_path):
    folder = RunFolder.create(tmp_path, {}, "Pole")
    folder.write_report({"a": math.nan, "b": np.float32("inf"), "c": np.int64(3), "d": [-math.inf]})
    text = (tmp_path / "metrics.jsonl").read_text()
    assert text == '{"a": null, "b": null, "c": 3, "d": [null]}\n'
    folder.close()


def test_sb3_reads_the_monitor_file_in_order(tmp_path):
    pytest.importorskip("pandas")
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    folder = RunFolder.create(tmp_path, {}, 'a "name",\nodd')
    folder.write_episodes([Episode(np.float32(n), n + 1) for n in range(300)], seconds=1.5)
    folder.write_episodes([Episode(1 / 3, 7, success=1.0)], seconds=2.25)
    folder.close()
    table = monitor.load_results(str(tmp_path))
    assert table.r.tolist() == [*range(300), 0.333333]
    assert table.l.tolist() == [*range(1, 301), 7]
    assert table.t.iloc[[0, -1]].tolist() == pytest.approx([1.5, 2.25])


def test_another_run_is_refused_and_untouched(run):
    live = resume(run)
    before = snapshot(run)
    with pytest.raises(InputError, match="still live"):
        resume(run)
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder.create(run, {}, "Other")
    live.close()
    live.close()
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder.create(run, {}, "Other")
    assert snapshot(run) == before


@pytest.mark.parametrize("name", ["settings.json", "monitor.csv", "checkpoints/step-1.ckpt"])
def test_files_that_a_run_would_overwrite_are_refused(tmp_path, name):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        RunFolder.create(tmp_path, {}, "Pole")
    assert list(snapshot(tmp_path)) == [tmp_path / name]


def test_a_file_is_no_folder_but_may_lie_in_one(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (tmp_path / "notes", tmp_path / "notes" / "run"):
        with pytest.raises(InputError, match="is a file"):
            RunFolder.create(path, {}, "Pole")
    RunFolder.create(tmp_path, {}, "Pole").close()
    assert (tmp_path / "notes").read_text() == "mine"


def test_retention_spares_the_newest_and_the_best(run):
    folder = resume(run)
    folder.save_best({"n": "best"})
    advance(folder, 3, 9, 10, 10, save=True)
    folder.close()
    names = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert names == [f"step-00000000{steps}.ckpt" for steps in ("0300", "0900", "1000")]
    assert open_checkpoint(run, only=["n"]) == ({"n": 10}, run)
    assert open_checkpoint(run / "best.ckpt", only=["n"]) == ({"n": "best"}, run)
    bare = shutil.copy(run / "best.ckpt", run / "mine.ckpt")
    assert open_checkpoint(bare, only=["n"]) == ({"n": "best"}, None)


@pytest.mark.filterwarnings("error::backstory.errors.BackstoryWarning")
@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data,
        lambda data: data[:-4],
        lambda data: data + b"\0" * 50,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.split(b'\n{"iteration": 3')[0].split(b"\n3.0,")[0],
    ],
    ids=["ahead", "torn", "zeros", "bom-crlf", "blank-lines", "no-last-line-end"],
)
def test_resume_repeats_no_iteration_or_episode(run, edit):
    for name in LOGS:
        (run / name).write_bytes(edit((run / name).read_bytes()))
    folder = resume(run)
    advance(folder, 3)
    folder.close()
    assert logged(run) == ([1, 2, 3], [1, 1.5, 2, 2.5, 3, 3.5])
    assert json.loads((run / "settings.json").read_text()) == {"seed": 1}


def test_lost_logs_give_no_duplicates_even_on_a_second_resume(run):
    for name in LOGS:
        (run / name).unlink()
    for _ in range(2):
        folder = resume(run)
        advance(folder, 3)
        folder.close()
    assert logged(run) == ([3], [3, 3.5])


def test_logs_that_end_before_the_checkpoint(run):
    (run / "metrics.jsonl").write_text('{"iteration": 1}\n{"itera')
    (run / "monitor.csv").write_text("#{}\nr,l,t\n1.0,10,1.0\n1.5,20,1")
    folder = resume(run)
    advance(folder, 3)
    folder.close()
    assert logged(run) == ([1, 3], [1, 3, 3.5])


def test_a_log_in_another_dialect_is_kept_aside(run):
    foreign = (run / "monitor.csv").read_text().replace(",", ";").encode("utf-16")
    (run / "monitor.csv").write_bytes(foreign)
    with pytest.warns(BackstoryWarning, match="did not write"):
        resume(run).close()
    assert (run / "set-aside/1/monitor.csv").read_bytes() == foreign


def test_damage_falls_back_loudly_and_reading_writes_nothing(run):
    first, second = sorted((run / "checkpoints").iterdir())
    second.write_bytes(second.read_bytes()[:-1])
    before = snapshot(run)
    with pytest.warns(BackstoryWarning, match=r"200\.ckpt is damaged.*older.*100\.ckpt"):
        assert open_checkpoint(run)[0]["n"] == 1
    assert snapshot(run) == before
    with pytest.raises(InputError, match="checksum"):
        open_checkpoint(second)
    first.write_bytes(b"")
    with pytest.raises(InputError, match="no intact checkpoint"):
        open_checkpoint(run)


def test_resuming_an_older_checkpoint_sets_the_newer_aside(run):
    with pytest.warns(BackstoryWarning, match="moved to"):
        resume(run / "checkpoints/step-000000000100.ckpt").close()
    assert open_checkpoint(run)[0]["n"] == 1
    assert logged(run) == ([1], [1, 1.5])
    assert logged(run / "set-aside/1")[0] == [1, 2, 3]
    assert open_checkpoint(run / "set-aside/1/step-000000000200.ckpt", ["n"]) == ({"n": 2}, None)


def test_a_newer_format_never_falls_back(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        checkpoint.write_checkpoint(run / "checkpoints/step-000000000300.ckpt", {})
    with pytest.raises(InputError, match=r"300\.ckpt has the newer format"):
        open_checkpoint(run)
    (run / "run.json").write_text('{"format_version": 2}')
    before = snapshot(run)
    with pytest.raises(InputError, match=r"run folder .* newer format"):
        RunFolder.reopen(run, {}, {})
    assert snapshot(run) == before


def test_paths_with_no_checkpoint(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        open_checkpoint(tmp_path / "absent")
    with pytest.raises(InputError, match="no run folder"):
        open_checkpoint(tmp_path)
    RunFolder.create(tmp_path, {}, "Pole").close()
    with pytest.raises(InputError, match="no checkpoint yet"):
        open_checkpoint(tmp_path)
