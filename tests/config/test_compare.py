"""A config as dotted keys."""

import json

import pytest

from runner.config.compare import definition, flatten, normalised, shareable
from runner.config.load import load_config
from tests.support import toys


def test_trackers_get_no_secrets():
    secrets = ["task.token=hush", "task.hub.api_key=hush", "data.train.db_password=hush", "slurm.setup=export A=hush"]
    shared = shareable(load_config(toys.noisy(), [*secrets, "task.tokenizer=gpt2", "task.max_tokens=9"]))
    assert "hush" not in repr(shared)
    assert (shared["task.tokenizer"], shared["task.max_tokens"], shared["data.batch_size"]) == ("gpt2", 9, 16)


def defined(*overrides):
    config = load_config(toys.noisy(), overrides)
    return json.loads(json.dumps(definition(config, {"data.train.length": 55}))), config


def as_earlier_releases_stored(*overrides):
    stored, config = defined(*overrides)
    return stored | {key: value for key, value in flatten(config.plain()).items() if key in stored}


def changes(stored, *overrides):
    new, config = defined(*overrides)
    old = normalised(stored, new, config)
    return [key for key in old | new if old.get(key) != new.get(key)]


@pytest.mark.parametrize(
    "word",
    [
        "task.token={}",
        "task.url=postgresql://user:{}@db.invalid/x",
        "task.sources=[{{name: a, apiKey: {}}}]",
        "task.credentials.login={}",
        "task.token=${{ANY}}",
        "task.login=${{HUB_TOKEN}}",
        "task.url=postgresql://user:${{ANY}}@db.invalid/x",
        "task.url=${{DATABASE}}",
    ],
)
def test_a_rotated_secret_is_no_change(word, monkeypatch):
    def given(secret):
        monkeypatch.setenv("ANY", secret)
        monkeypatch.setenv("HUB_TOKEN", secret)
        monkeypatch.setenv("DATABASE", f"postgresql://user:{secret}@db.invalid/x")
        return word.format(secret)

    today, _ = defined(given("made-up-one"))
    earlier = as_earlier_releases_stored(given("made-up-one"))
    assert "made-up" not in repr(today) and "made-up" in repr(earlier)
    assert changes(today, given("made-up-two")) == changes(earlier, given("made-up-two")) == []
    assert "made-up" not in repr(normalised(earlier, *defined(given("made-up-two"))))


@pytest.mark.parametrize("key", ["optimizer.lr", "seed", "task.max_new_tokens", "task.eos_token", "task.tokenizer"])
def test_a_changed_variable_is_a_change(key, monkeypatch):
    word = f"{key}=${{VALUE}}"
    monkeypatch.setenv("VALUE", "1000")
    stored = [defined(word)[0], as_earlier_releases_stored(word), defined(f"{key}=1000")[0]]
    assert stored[0][key].startswith("${VALUE} (digest ")
    for old in stored:
        assert changes(old, word) == []
    assert changes(stored[0], f"{key}=1e3") == []
    monkeypatch.setenv("VALUE", "2000")
    for old in stored:
        assert changes(old, word) == [key]


@pytest.mark.parametrize("now", ["task.url=postgresql://user:made-up-two@other.invalid", "task.url=${DATABASE}"])
def test_another_host_is_a_change_that_shows_no_password(now, monkeypatch):
    monkeypatch.setenv("DATABASE", "postgresql://user:made-up-two@other.invalid")
    stored = as_earlier_releases_stored("task.url=postgresql://user:made-up-one@db.invalid")
    assert changes(stored, now) == ["task.url"]
    new, config = defined(now)
    assert "made-up" not in repr([normalised(stored, new, config), new])
