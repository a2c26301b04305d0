"""A cache is used again only for the same inputs, and is as private as its files."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from runner.datasets import Records, Text, TokenFile, cache, digests, write_tokens
from runner.hf import Chat
from runner.runtime import privacy
from runner.setup.content import content_digest
from tests.support.language_models import CHAT_ML, save_tokenizer


@pytest.fixture(autouse=True)
def own_cache(in_temporary_folder, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", "cache")


def folders():
    return [path for path in Path("cache").iterdir() if path.is_dir()]


def test_a_tokenizer_is_told_by_any_of_its_files():
    Path("a.txt").write_text("cat dog bird")
    Path("words").mkdir()
    Path("words/tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    for words, tokens in [("cat dog bird", [5, 6, 7]), ("dog bird cat", [7, 5, 6]), ("cat dog bird", [5, 6, 7])]:
        Path("words/vocab.txt").write_text("\n".join(f"[PAD] [UNK] [CLS] [SEP] [MASK] {words}".split()))
        assert Text("a.txt", 4, tokenizer="words")[0]["input_ids"].tolist() == [2, *tokens]
    assert len(folders()) == 2


def test_a_chat_follows_its_template():
    Path("a.csv").write_text("prompt,answer\na,b\n")
    before = Chat("a.csv", save_tokenizer())[0]["input_ids"]
    assert torch.equal(Chat("a.csv", save_tokenizer("x" + CHAT_ML))[0]["input_ids"][1:], before)


def test_the_content_counts_and_is_read_only_after_a_change(monkeypatch):
    monkeypatch.setattr(digests, "_CLOCK_TICK_NS", 0)
    path = Path("a.csv")
    for word in ("old", "new"):
        path.write_text(f"text\n{word}\n")
        os.utime(path, (0, 0))  # as some archives and copies have it
        assert list(Records(path)) == [{"text": word}]
    path.touch()
    Records(path)
    assert len(folders()) == 2
    monkeypatch.setattr(digests, "_file_digest", None)
    assert list(Records(path)) == [{"text": "new"}]


def test_other_code_makes_the_cache_again(monkeypatch):
    Path("a.csv").write_text("text\na\n")
    Records("a.csv")
    shutil.copytree(Path(cache.__file__).parent, "later")
    with Path("later/tables.py").open("a") as file:
        file.write("CHANGED = True\n")
    monkeypatch.setattr(cache, "__file__", str(Path("later/cache.py").absolute()))
    Records("a.csv")
    assert len(folders()) == 2


def test_all_caches_of_a_file_become_as_private_as_it_is(monkeypatch):
    # pytest's own folder is private, which would make every file so.
    monkeypatch.setattr(privacy, "_is_readable", lambda path, group: bool(path.stat().st_mode & 0o004))
    path = Path("a.csv")
    path.write_text("text\na\n")
    path.chmod(0o644)
    Records(path)
    assert folders()[0].stat().st_mode == Path("cache").stat().st_mode
    path.chmod(0o600)
    Text(path, 2)
    assert [folder.stat().st_mode & 0o777 for folder in folders()] == [0o700, 0o700]


def test_a_content_digest_is_that_of_earlier_releases_wherever_the_cache_is(monkeypatch):
    """Checkpoints hold these, and a resume compares them."""
    Path("a.txt").write_text("one\ntwo\n")
    Path("a.csv").write_text('prompt,answer\na,"b\nc"\n')
    Path("a.json").write_text('[{"text": "a", "n": 1.5}]')
    write_tokens([range(9)], "a.bin")
    save_tokenizer()
    for place in ("cache", "elsewhere"):
        monkeypatch.setenv("LOCKSTEP_CACHE", place)
        sets = [Text("a.txt", 2), Text("a.json", 2, tokenizer="tokenizer"), Records(["a.csv", "a.json"])]
        sets += [TokenFile("a.bin", 2), Chat("a.csv", "tokenizer")]
        assert list(map(content_digest, sets)) == [
            "5e112b5f6dcffc8c",
            "f02f54f75721cbc1",
            "549b2045cd303c4e",
            "9ef369af8948cac6",
            "92cebf2d43a7f145",
        ]
