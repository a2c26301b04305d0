"""Text, token and JSON Lines files."""

import os
import pickle
import time
import tracemalloc
from pathlib import Path

import pytest

import runner
from runner.datasets import Records, Text, TokenFile, write_tokens
from tests.support import toys


def decoded(dataset):
    return bytes(token for index in range(len(dataset)) for token in dataset[index]["input_ids"][1:].tolist())


def test_each_token_is_predicted_once():
    assert write_tokens([[1, 2, 3], [70000, 5, 6, 7, 8]], "tokens.bin", "uint32") == 8
    assert [sample["input_ids"].tolist() for sample in TokenFile("tokens.bin", 4, "uint32")] == [
        [1, 2, 3, 70000],
        [70000, 5, 6, 7],
    ]
    with pytest.raises(runner.InputError, match="do not fit uint16"):
        write_tokens([[70000]], "tokens.bin")


def test_whole_files_are_held_out_and_a_change_is_noticed():
    Path("corpus/.hidden").mkdir(parents=True)
    Path("corpus/.hidden/x").write_bytes(b"\xff")
    for letter in "abcdefghijklmnopqrst":
        Path(f"corpus/{letter}.txt").write_text(letter * 30)
    train, val = (set(decoded(Text("corpus", 2, split, holdout=0.1))) - set(b"\n") for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (18, 2, set())
    Path("corpus/a.txt").write_text("Zé" * 9)
    assert "éZ".encode() in decoded(Text("corpus", 2))


def test_one_file_holds_out_its_end():
    Path("one.jsonl").write_text('{"text": "aaaaaaaa"}\n' * 3 + '\n{"text": "bbbbbbbb"}\n')
    assert decoded(Text("one.jsonl", 2, "val", holdout=0.25)) == b"bbbbbbb\n"
    assert b"b" not in decoded(Text("one.jsonl", 2, "train", holdout=0.25))


def test_json_lines_by_index_over_several_files():
    Path("a.jsonl").write_bytes(b'\xef\xbb\xbf{"n": 0}\r\n\r\n{"n": "\xc3\xa9"}\r\n')
    Path("b.jsonl").write_text('{"n": 2}')
    assert list(Records(".")) == [{"n": 0}, {"n": "é"}, {"n": 2}]


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"{oops", "this is not JSON"), (b'{"txet": 1}', "there is no field text"), (b"\xff", "this is not UTF-8")],
)
def test_a_bad_line_is_named(line, message):
    Path("bad.jsonl").write_bytes(b'{"text": "a"}\n\n' + line)
    for make in (lambda: Records("bad.jsonl", ["text"]), lambda: Text("bad.jsonl", 2)):
        with pytest.raises(runner.InputError, match=f"bad.jsonl:3: {message}"):
            make()


def test_memory_does_not_grow_with_the_corpus():
    Path("large.txt").write_text(("x" * 999 + "\n") * 30_000)
    tracemalloc.start()
    try:
        data = Text("large.txt", 1001)
        assert (len(data), data[29_999]["input_ids"][0]) == (30_000, ord("x"))
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def prepared_once():
    if not Path("cache").exists():
        with Path("preparations").open("a") as file:
            file.write(os.environ["RANK"])
        time.sleep(0.5)
        Path("cache").touch()
    return toys.points(8)


def test_rank_zero_prepares_and_the_others_find_its_cache(fit_on):
    fit_on(3, toys.noisy(), f"data.train={{_target_: {__name__}.prepared_once}}", "train.steps=1")
    assert Path("preparations").read_text() == "0"


def test_a_token_file_is_opened_once_and_not_mistaken_for_an_earlier_one(monkeypatch):
    write_tokens([range(100)], "tokens.bin")
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *more: opened.append(path) or real(path, *more))
    data = pickle.loads(pickle.dumps(TokenFile("tokens.bin", 4)))
    assert [data[index]["input_ids"].tolist() for index in (0, 32, 1)] == [[0, 1, 2, 3], [96, 97, 98, 99], [3, 4, 5, 6]]
    assert len(opened) == 1
    write_tokens([range(7, 50)], "new.bin")
    Path("new.bin").replace("tokens.bin")
    assert TokenFile("tokens.bin", 4)[0]["input_ids"].tolist() == [7, 8, 9, 10]
