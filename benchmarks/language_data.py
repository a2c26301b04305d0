"""Tokenising beside `datasets.map`, how full packed rows are, and how reading streams scales."""

import itertools
import json
import os
import random
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import transformers

import runner
from benchmarks.harness import print_table
from runner.data.batch import BatchSplitter
from runner.data.shards import ShardSampler
from runner.data.streams import StreamSampler
from runner.runtime.process import usable_cores
from runner.runtime.progress import Cursor

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS, BATCH, STREAMS, STREAM_LENGTH = 3, 1024, 4096, 2000


def seconds(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def documents() -> list[str]:
    """Python's own source, in pieces of mixed length."""
    draw, paths = random.Random(0), sorted(Path(sysconfig.get_path("stdlib")).glob("[a-r]*/**/*.py"))
    text = "".join(path.read_text(errors="replace") for path in paths)[:8_000_000]
    cuts = itertools.accumulate(iter(lambda: 1 + int(draw.lognormvariate(6.5, 1)), 0), initial=0)
    return [text[start:stop] for start, stop in itertools.pairwise(itertools.takewhile(len(text).__gt__, cuts))]


def with_datasets(path: Path, cache: str, processes: int | None) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    table = datasets.Dataset.from_json(str(path), cache_dir=cache)
    options = {"batched": True, "num_proc": processes, "remove_columns": "text"}
    table.map(lambda rows: tokenizer(rows["text"], return_attention_mask=False, verbose=False), **options)


def tokenising(folder: Path, texts: list[str]) -> list[list[object]]:
    (path := folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    rounds = []
    for _ in range(ROUNDS):
        os.environ["LOCKSTEP_CACHE"] = tempfile.mkdtemp(dir=folder)
        ours = seconds(runner.datasets.Text, path, 1025, tokenizer=TOKENIZER)
        theirs = [seconds(with_datasets, path, tempfile.mkdtemp(dir=folder), each) for each in (None, usable_cores())]
        rounds.append([ours, *(ours / each for each in theirs)])
    ours, threads, processes = map(statistics.median, zip(*rounds, strict=True))
    return [
        [f"Tokenising {path.stat().st_size / 1e6:.0f} MB", f"{ours:.1f} s"],
        ["Over `datasets.map` with the tokenizer's threads", f"{threads:.2f}"],
        ["Over `datasets.map` with a process for each core", f"{processes:.2f}"],
    ]


def packing(folder: Path, texts: list[str]) -> list[list[object]]:
    records = ({"prompt": text[: len(text) // 3], "answer": text[len(text) // 3 :]} for text in texts)
    (path := folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = runner.hf.Chat(path, TOKENIZER, 2048, pack=True)
    filled = sum(len(data[index]["input_ids"]) for index in range(len(data))) / len(data) / 2048
    return [[f"Positions filled, by {len(texts):,} chats in rows of 2,048", f"{filled:.1%}"]]


class Lines:
    def __iter__(self) -> Iterator[Any]:
        return (json.loads('{"text": "a short document"}') for _ in range(STREAM_LENGTH))


def streams() -> list[list[object]]:
    """The ranks are simulated: a job can take batches as fast as one of them makes its part."""

    def sampler(ranks: int, lanes: int | None) -> Any:
        common = {"name": "data", "seed": 0, "splitter": BatchSplitter(4, 0, ranks), "batch_size": BATCH}
        if not lanes:
            return StreamSampler(**common, stream=Lines())
        return ShardSampler(**common, shards=runner.Shards([Lines()] * STREAMS, lanes), replay=None)

    rows: list[list[object]] = []
    for name, ranks, lanes in [("one stream", 64, None), *(("256 lanes", ranks, 256) for ranks in (1, 8, 64))]:
        batches = sampler(ranks, lanes).batches(Cursor())
        next(batches)
        rate = 100 * BATCH / seconds(list, itertools.islice(batches, 100))
        rows.append([f"Samples a second from {name}, on {ranks} ranks", f"{rate:,.0f}"])
    for step in (250, 1_000_250):
        turn, offset = divmod(step * BATCH // 256, STREAM_LENGTH)
        batches = sampler(64, 256).batches(Cursor(0, step * BATCH, dict.fromkeys(range(256), (turn, offset, None))))
        rows.append([f"The first batch after a resume at step {step:,}", f"{1000 * seconds(next, batches):.0f} ms"])
    return rows


def main() -> None:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        texts = documents()
        rows = [*tokenising(Path(folder), texts), *packing(Path(folder), texts), *streams()]
    print_table("Language data", ["What", "Measured"], rows)


if __name__ == "__main__":
    main()
