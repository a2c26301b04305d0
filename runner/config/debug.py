"""Debug mode is a config like any other."""

import atexit
import shutil
import tempfile

from runner.config.schema import Config

_VALIDATION_BATCHES = 2


def for_debugging(config: Config) -> Config:
    """The config cut down to a few steps on one device, in a folder that lasts until the interpreter exits."""
    folder = tempfile.mkdtemp(prefix="lockstep-debug-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    train = config.train
    return config.replacing(
        {
            "run_dir": folder,
            "data.workers": 0,
            "data.limit_val": _VALIDATION_BATCHES,
            "data.limit_test": _VALIDATION_BATCHES,
            "train.steps": min(train.steps or train.debug_steps, train.debug_steps),
            "train.strategy": "ddp",
            "train.deepspeed": None,
            "train.offload": "none",
            "train.sync_batchnorm": False,
            "train.compile": False,
            "train.resume": "auto",
            "log.every_steps": 1,
            "log.wandb.mode": "disabled",
            "guard.hang_seconds": None,
        }
    )
