import pytest
from served import SMALL, SPACES, Process

from backstory.client import Client


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One PPO server for the tests that leave it running. It must outlive them all."""
    flags = ["--out", "run", "--batch-steps", 64, "--prev-action", "--prev-reward", "--seq-len", 4]
    flags += ["--max-body-bytes", 200_000, "--request-timeout-seconds", 3]
    flags += ["--max-queued-steps", 100_000]  # The learner may have to compile its kernels first.
    with Process(tmp_path_factory.mktemp("server"), *SPACES, *SMALL, *flags) as running:
        yield running
        now = running.status()
        received = now["received_steps"] - now["dropped"]["training_disabled"]
        assert running.stop() == 0, running.log()
        assert running.reports()[-1]["env_steps"] == received
        assert "Traceback" not in running.log()


@pytest.fixture
def client(server):
    with Client(server.url, timeout_seconds=200) as opened:
        yield opened
