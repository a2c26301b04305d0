"""A config as dotted keys."""

from runner.config.compare import shareable
from runner.config.load import load_config
from tests.support import toys


def test_trackers_get_no_secrets():
    secrets = ["task.token=hush", "task.hub.api_key=hush", "data.train.db_password=hush", "slurm.setup=export A=hush"]
    shared = shareable(load_config(toys.noisy(), [*secrets, "task.tokenizer=gpt2", "task.max_tokens=9"]))
    assert "hush" not in repr(shared)
    assert (shared["task.tokenizer"], shared["task.max_tokens"], shared["data.batch_size"]) == ("gpt2", 9, 16)
