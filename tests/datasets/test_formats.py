"""Every format gives the same records, however it was saved, and a bad one is named."""

import bz2
import csv
import gzip
import io
import json
import os
import signal
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.datasets import Records, Text, TokenFile, cache, lines, text
from tests.support.language_models import save_tokenizer
from tests.support.runs import in_child

ROWS = [{"text": 'one, "two";\nthree', "kind": "a"}, {"text": "=é\t4", "kind": "b"}, {"text": "five", "kind": "007"}]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", True),
}


def table(rows, **dialect):
    writer = csv.DictWriter(content := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return content.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows),
    "lines.json": lambda rows: "\n".join(map(json.dumps, rows)),
    "lines.txt": lambda rows: "\n".join(map(json.dumps, rows)),
    "array.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "a.csv": table,
    "semicolons.CSV": lambda rows: table(rows, delimiter=";"),
    "excel.csv": lambda rows: "sep=|\r\n" + table(rows, delimiter="|") + "|\r\n\r\n",
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
}
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20)


def tokens_of(data):
    return [token for index in range(len(data)) for token in data[index]["input_ids"][:1].tolist()]


@settings(max_examples=150)
@given(
    st.lists(st.fixed_dictionaries({"text": TEXTS, "kind": st.sampled_from("ab")}), min_size=1, max_size=5),
    st.sampled_from(list(WRITERS)),
    st.sampled_from(list(PACKERS)),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_records_come_back_as_they_were_written(rows, name, packer, encoding):
    path = Path(tempfile.mkdtemp(dir="."), name + packer)
    path.write_bytes(PACKERS[packer](WRITERS[name](rows).encode(encoding)))
    is_table = name.lower().endswith("sv")
    if is_table:
        rows = [row | {"text": row["text"].replace("\r\n", "\n").replace("\r", "\n")} for row in rows]
    assert list(Records(path)) == rows
    if name == "lines.txt":
        with pytest.raises(runner.InputError, match=r"lines\.txt.* begins with a JSON record.*\.jsonl"):
            Text(path, 2)
    elif is_table and not all(row["text"].strip() for row in rows):
        with pytest.raises(runner.InputError, match="the field text is empty"):
            Text(path, 2)
    else:
        assert bytes(tokens_of(Text(path, 2))) == "\n".join(row["text"] for row in rows).encode()


def test_a_folder_or_a_glob_of_several_formats_with_each_records_place():
    Path("data").mkdir()
    Path("data/README.md").write_text("Not a record.")
    for name in ("a.csv", "array.json"):
        Path("data", name).write_text(WRITERS[name](ROWS), newline="")
    nested = [{"text": "x", "messages": [{"role": "user"}], "image": b"\xff\0"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(nested), "data/b.parquet")
    records = Records("data")
    assert list(records) == [*ROWS, *ROWS, *nested]
    places = [Path(records.source_of(index)).name for index in (1, 4, 6)]
    assert places == ["a.csv:4", "array.json, record 2", "b.parquet, record 1"]
    assert list(Records("d*/a*")) == ROWS * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"}, {"text": }]', "a.json, record 2: this is not an array"),
        ("a.json", b'[{"text": "a"}, {"txt": "b"}]', "a.json, record 2: there is no field text"),
        ("a.json", b'{\n"text": "a"\n}', "a.json:1: this object spans several lines"),
        ("a.jsonl", b'{"text": [{"role": "user"}]}', "a.jsonl:1: text is a list.*runner.hf.Chat"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "a.jsonl:1: this is not UTF-8"),
        ("a.csv", b"text,kind\na,b\nc,d,e\n", "a.csv:3: this row has 3 cells"),
        ("a.csv", b'text,kind\na,b\n"c,d\n', "a.csv:3: a quote"),
        ("a.csv", b"text,text\na,b\n", "two columns are called text"),
        ("a.csv", "text\na\né\n".encode("cp1252"), "a.csv:3: this is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-12], "cannot be read as gzip"),
        ("a.parquet", b"version https://git-lfs", "cannot be read as Parquet"),
    ],
)
def test_a_bad_record_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(runner.InputError, match=message):
        Text(name, 2)


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(lines, "MOST_BYTES", 2**20)
    Path("a.jsonl").write_text(json.dumps({"text": "a" * 2**20}))
    with pytest.raises(runner.InputError, match=r"a\.jsonl:1: this line has more than 1 MiB"):
        Records("a.jsonl")


def test_memory_does_not_grow_with_a_line():
    Path("line.txt").write_text("word " * 8_000_000)
    tracemalloc.start()
    try:
        assert len(Text("line.txt", 1001)) == 40_000
        assert tracemalloc.get_traced_memory()[1] < 10 * lines.PIECE_BYTES
    finally:
        tracemalloc.stop()


def test_token_shards_of_any_kind_are_read_as_one():
    Path("shards").mkdir()
    runner.datasets.write_tokens([range(5)], "shards/0.bin")
    np.save("shards/1.npy", np.arange(5, 11, dtype=np.int64).reshape(2, 3))
    header = np.array([20240520, 1, 3, *[0] * 253], "<i4")
    Path("shards/2.bin").write_bytes(header.tobytes() + np.arange(11, 14, dtype="<u2").tobytes())
    data = TokenFile("shards", 4)
    assert [each["input_ids"].tolist() for each in data] == [list(range(start, start + 4)) for start in (0, 3, 6, 9)]
    assert data.source_of(2).endswith("1.npy, tokens 1 to 4")
    np.save("floats.npy", np.ones(9))
    with pytest.raises(runner.InputError, match="integer tokens"):
        TokenFile("floats.npy", 4)


def test_tokenising_is_shared_out_and_goes_on_after_a_kill(monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer())
    documents = [f"document {number} " * 5 for number in range(400)]
    Path("a.jsonl").write_text(WRITERS["a.jsonl"]([{"text": each} for each in documents]))
    real, parent = text._tokenised, os.getpid()

    def tokenised(tokenizer, marks, items, counts):
        if items[0].number > 300 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getppid(), signal.SIGKILL)
        with Path("calls").open("a") as file:
            file.write(f"{os.getpid()} {items[0].number}\n")
        return real(tokenizer, marks, items, counts)

    for module, name, value in [(text, "_tokenised", tokenised), (text, "_CHUNK", 1000), (cache, "_NOTE_SECONDS", 0)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(cache, "usable_cores", lambda: 2)
    assert in_child(lambda: Text("a.jsonl", 2, tokenizer="tokenizer")) == -signal.SIGKILL
    Path("calls").unlink()
    data = Text("a.jsonl", 2, tokenizer="tokenizer")
    calls = np.loadtxt("calls", int)
    assert calls[:, 1].min() > 200
    assert parent not in calls[:, 0]
    expected = [token for each in documents for token in (*tokenizer(each)["input_ids"], tokenizer.eos_token_id)]
    assert tokens_of(data) == expected[:-1]
