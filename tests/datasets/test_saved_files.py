"""Files as people save them give the clean file's result, or a refusal that names the place."""

import json
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.datasets import Records, Text, json_files, lines
from tests.datasets.test_formats import tokens_of


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def text_of(path, **options):
    return bytes(tokens_of(Text(path, 2, **options))).decode()


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_any_line_ending_is_a_newline(ending, monkeypatch):
    monkeypatch.setattr(lines, "PIECE_BYTES", 4)  # which cuts the first CRLF in two
    assert text_of(written("a.txt", "one\ntwo\n\nthree\n".replace("\n", ending))) == "one\ntwo\n\nthree\n"
    table = written("a.csv", 'text,kind\n"one\ntwo",a\n'.replace("\n", ending))
    assert list(Records(table)) == [{"text": "one\ntwo", "kind": "a"}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "one\n"), ("a.csv", "text\none\n"), ("a.jsonl", '{"text": "a"}\n'), ("a.json", '[{"text": "a"}]')],
)
def test_utf16_without_a_mark_is_refused(name, content, encoding):
    with pytest.raises(runner.InputError, match=f"{name}:1: this is not UTF-8"):
        Text(written(name, content.encode(encoding)), 2)


def test_side_files_are_left_out_unless_they_are_named():
    written("corpus/a.txt", "one")
    for name in ("Desktop.ini", "Thumbs.db", "a.txt:Zone.Identifier", "~$a.csv", "Icon\r", "._a.txt", ".DS_Store"):
        written(f"corpus/{name}", "side")
    for folder in ("__MACOSX", "$RECYCLE.BIN/user"):
        written(f"corpus/{folder}/a.txt", "side")
    assert [text_of(path) for path in ("corpus", "corpus/*", "corpus/**/*.txt")] == ["one"] * 3
    assert text_of("corpus/Desktop.ini") == text_of("corpus/__MACOSX/*") == "side"


@pytest.mark.parametrize(
    "texts",
    [
        ['"It was fine', "Too loud", 'so I sent it back"', "Works"],
        ['"Never again," she said', "Works"],
        ['A 5" disk', '"Wow"', '"'],
    ],
)
def test_the_quotes_of_a_plain_tsv_are_text(texts):
    path = written("a.tsv", "text\tlabel\n" + "".join(f"{text}\tgood\n" for text in texts))
    assert [row["text"] for row in Records(path)] == texts


def test_a_quoted_tsv_and_spaces_after_commas():
    assert list(Records(written("a.tsv", 'n\ttext\n1\t"a ""b"""\n2\t"c\nd"\n'))) == [
        {"n": "1", "text": 'a "b"'},
        {"n": "2", "text": "c\nd"},
    ]
    assert list(Records(written("b.tsv", '"text"\n"a\nb"\n'))) == [{"text": "a\nb"}]
    assert list(Records(written("a.csv", 'n, text\n1, a\n2, "b, c"\n'))) == [
        {"n": "1", "text": "a"},
        {"n": "2", "text": "b, c"},
    ]
    assert list(Records(written("b.csv", "n,text\n1, a\n"))) == [{"n": "1", "text": " a"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'text\n"one\ntwo"\n', "a.tsv:2: this quote may be text"),
        ("a.tsv", 'text\tn\n"a" b\t1\nc\t2\nd\n', "a.tsv:2: a quote.*give line 4 as many cells"),
        ("a.csv", "text,n\n ,1\n", "a.csv:2: the field text is empty"),
        ("a.csv", "text,n\na,1\n\ufefftext,n\nb,2\n", "a.csv:3: this row repeats the header"),
        ("a.jsonl", '{"text": "a"}\n{"text": NaN}\n', "a.jsonl:2: the field text is empty"),
        ("a.json", '[{"text": "a"}\n][{"text": "b"}]', "a.json, record 2: .*more after its end"),
        ("a.json", '[{"text": "a"}, {"text": "b', "a.json, record 2: this is not an array"),
    ],
)
def test_a_bad_or_empty_cell_is_named(name, content, message):
    for make in (lambda path: Records(path, ["text"]), lambda path: Text(path, 2)):
        with pytest.raises(runner.InputError, match=message):
            make(written(name, content))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 20))
def test_an_array_is_read_alike_wherever_its_pieces_end(monkeypatch, values, indent, size):
    monkeypatch.setattr(lines, "PIECE_BYTES", size)
    monkeypatch.setattr(json_files, "_READ_AHEAD", size)
    with Path(written("a.json", json.dumps(values, indent=indent, ensure_ascii=False))).open("rb") as file:
        assert [value for _, value in json_files.read_array(file)] == values


@pytest.mark.parametrize(("name", "form"), [("a.json", "[\n%s]"), ("a.jsonl", "%s\n")])
def test_nesting_has_one_limit(name, form):
    def nested(depth):
        return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert list(Records(written(name, form % nested(100)))) == [json.loads(nested(100))]
    for depth in (101, 200_000):
        with pytest.raises(runner.InputError, match="1: this record is nested more than 100 deep"):
            Records(written(name, form % nested(depth)))


@pytest.mark.parametrize(
    ("name", "start", "repeated", "place"),
    [
        ("a.json", '[{"text": "a"}, {"text": "', "words ", "a.json, record 2"),
        ("a.json", '[{"text": [', "1234, ", "a.json, record 1"),
        ("a.csv", 'text\n"', "a" * 99 + "\n", "a.csv:2"),
    ],
    ids=["text", "list", "table"],
)
def test_a_large_record_is_refused_before_it_is_all_read(name, start, repeated, place, monkeypatch):
    monkeypatch.setattr(lines, "MOST_BYTES", 2**16)
    monkeypatch.setattr(lines, "PIECE_BYTES", 2**12)
    written(name, start + repeated * (2**23 // len(repeated)))
    tracemalloc.start()
    try:
        with pytest.raises(runner.InputError, match=f"{place}: this .* has more than"):
            Records(name)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_parquet_has_the_same_limits(monkeypatch):
    monkeypatch.setattr(lines, "MOST_BYTES", 1000)
    monkeypatch.setattr(json_files, "MOST_DEPTH", 3)
    for values, message in [(["a", "b" * 2000], "has more than"), ([[], [[["a"]]]], "is nested")]:
        pyarrow.parquet.write_table(pyarrow.table({"text": values}), "a.parquet")
        with pytest.raises(runner.InputError, match=f"a.parquet, record 2: this record {message}"):
            Records("a.parquet")


def test_records_are_not_learned_as_plain_text():
    raw = json.dumps([{"content": "Café"}])
    written("corpus/part.json", raw)
    written("corpus/README.md", "A corpus.")
    with pytest.raises(runner.InputError, match=r"part\.json, record 1: there is no field text.*field to null"):
        Text("corpus", 2)
    assert text_of("corpus", field="content") == "A corpus.\nCafé"
    assert text_of("corpus", field=None) == f"A corpus.\n{raw}"
    written("corpus/main.py", "print(1)\n" * 100)
    with pytest.raises(runner.InputError, match=r"part\.json"):  # however small a part of the corpus it is
        Text("corpus", 2)


@pytest.mark.parametrize("content", ['{"text": "a"}\n{"text": "b"}\n', '{"content": "a"}\n', '[\n{"text": "a"}\n]\n'])
@pytest.mark.parametrize("name", ["a.txt", "part-00000"])
def test_records_under_another_suffix_are_refused_and_each_way_out_works(name, content):
    with pytest.raises(runner.InputError, match=rf"{name} begins with a JSON record.*\.jsonl.*field to null"):
        Text(written(name, content), 2)
    assert text_of(name, field=None) == content
    Path("link.json").symlink_to(name)
    assert text_of("link.json", field="text" if "text" in content else "content").startswith("a")


@pytest.mark.parametrize("content", ["[1] A footnote.\n", "{\\rtf1 Words}\n", "[1, 2]\n[3, 4]\n"])
def test_text_may_begin_with_a_bracket(content):
    assert text_of(written("a.txt", content)) == content
