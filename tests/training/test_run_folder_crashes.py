"""Real processes, killed or out of disk while they save."""

import json
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from backstory.data.steps import Episode
from backstory.errors import InputError, RunError
from backstory.training.run_folder import RunFolder, open_checkpoint

resource = pytest.importorskip("resource")


def resume(path):
    tree, _ = open_checkpoint(path)
    return RunFolder.reopen(path, {}, tree["folder"]), tree["n"]


def iterate(folder, n):
    folder.write_episodes([Episode(n, 1)], seconds=n)
    folder.write_report({"iteration": n})
    folder.save({"n": n, "replay": np.full(100_000, n)}, env_steps=n, keep=1)


def save_forever(path):
    folder, last = resume(path)
    for n in count(last + 1):
        iterate(folder, n)
        os.write(1, b"%d\n" % n)


def hold_with_a_child(path):
    folder, _ = resume(path)
    if os.fork() == 0:
        os.write(1, b"forked\n")
    os.read(0, 1)
    folder.close()


def kill_fifty_savers(path):
    """Savers are forked, since fifty fresh interpreters would take a minute."""
    warnings.simplefilter("error")
    delays, finished = random.Random(0), 0
    for attempt in range(50):
        read_end, write_end = os.pipe()
        if (saver := os.fork()) == 0:
            try:
                os.dup2(write_end, 1)
                save_forever(path)
            finally:
                os._exit(1)
        os.close(write_end)
        with open(read_end, "rb") as pipe:
            # Some die while they resume, the others after at least one save.
            said = pipe.readline() if attempt % 5 else b""
            time.sleep(delays.uniform(0, 0.02))
            os.kill(saver, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(saver, 0)[1]) == -signal.SIGKILL
            finished = max([finished, *map(int, (said + pipe.read()).split())])
        tree, _ = open_checkpoint(path)
        assert tree["n"] >= finished and (tree["replay"] == tree["n"]).all()


@pytest.fixture
def run(tmp_path):
    folder = RunFolder.create(tmp_path, {}, "Pole")
    iterate(folder, 0)
    folder.close()
    return tmp_path


def test_fifty_kills_lose_no_finished_checkpoint(run):
    subprocess.run([sys.executable, __file__, "kill_fifty_savers", run], check=True)
    folder, last = resume(run)
    folder.close()
    assert last >= 40
    reports = (run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in reports] == list(range(last + 1))
    episodes = np.loadtxt(run / "monitor.csv", delimiter=",", skiprows=2)
    assert episodes[:, 0].tolist() == list(range(last + 1))
    assert not list(run.rglob("*tmp"))


def test_the_lock_dies_with_its_process_although_a_child_lives_on(run):
    command = [sys.executable, __file__, "hold_with_a_child", run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"forked\n"
        with pytest.raises(InputError, match="still live"):
            resume(run)
        holder.kill()
        holder.wait()
        resume(run)[0].close()


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_the_previous_checkpoint_and_whole_lines(run):
    folder, _ = resume(run)
    with pytest.raises(RunError, match=r"1\.ckpt: File too large"), file_size_limit(50_000):
        iterate(folder, 1)
    assert open_checkpoint(run)[0]["n"] == 0
    assert len(list((run / "checkpoints").iterdir())) == 1
    with pytest.raises(RunError, match=r"metrics\.jsonl"), file_size_limit(40):
        folder.write_report({"iteration": 2})
    iterate(folder, 2)
    folder.close()
    reports = (run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in reports] == [0, 1, 2]


def test_a_full_disk_at_the_start_leaves_the_folder_free(tmp_path):
    with pytest.raises(RunError, match="File too large"), file_size_limit(20):
        RunFolder.create(tmp_path, {}, "Pole")
    RunFolder.create(tmp_path, {}, "Pole").close()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
