import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.pool import Pools

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def closed_world(tmp_path_factory):
    """Nothing is read from, written to or sent beyond this machine's temporary folder and loopback."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "ACCELERATE_"))]:
            patch.delenv(name)
        settings = {
            "WANDB_MODE": "offline",
            "WANDB_BASE_URL": "http://127.0.0.1:9",
            "WANDB_ERROR_REPORTING": "false",
            **{f"WANDB_{kind}_DIR": home / "wandb" for kind in ("CONFIG", "CACHE", "DATA")},
            "HF_HOME": home / "hf",
            "HF_HUB_OFFLINE": 1,
            "NO_ALBUMENTATIONS_UPDATE": 1,
            "LOCKSTEP_CACHE": home / "cache",
            "OMP_NUM_THREADS": 1,
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")])),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        for name, value in settings.items():
            patch.setenv(name, str(value))
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, leaves_no_launcher_variables, monkeypatch):  # so monkeypatch undoes its own first
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def open_folder(monkeypatch):
    """Work in a folder that anyone can enter, unlike pytest's own."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, monkeypatch.context() as patch:
        Path(folder).chmod(0o755)
        patch.chdir(folder)
        yield
    os.umask(umask)


@pytest.fixture(autouse=True)
def seeded():
    """A model that a test builds does not depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def leaves_no_launcher_variables(closed_world):
    """Libraries take these for a launcher's, so a later test would fail or not by the order in which they run."""
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    unset = [name for name in names if name not in os.environ]
    yield
    assert not [name for name in unset if os.environ.pop(name, None) is not None]


@pytest.fixture(scope="session")
def pools(closed_world):
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture
def on(pools):
    """`on(n, function)` calls the function on n real processes, and returns each one's result."""
    return pools.call


@pytest.fixture
def fit_on(pools):
    return pools.fit
