"""The report page."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import runner
from tests.support import toys
from tests.support.commands import lockstep

NAME = "<script>alert(1)</script><b>&"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_runs_are_overlaid_with_marks_and_differences_and_names_stay_text():
    data = toys.points(55)
    data.tensors[0][0] = float("nan")
    for stop in (5, 99):
        runner.fit(
            toys.noisy(name=NAME, run_dir="runs/a", guard={"max_skipped_share": 1}),
            train=data,
            callbacks=[toys.interrupt_at(stop)],
        )
    while_going = runner.on("after_step", lambda run: lockstep("report", "runs"), once=7)
    runner.fit(toys.noisy(name="b"), overrides=["optimizer.lr=0.5"], callbacks=[while_going])

    page = Page("runs/report.html")
    assert {NAME, "running", "finished", "restart at step 5", "checkpoint at step 12", "optimizer.lr", "0.5"} <= set(
        page.texts
    )
    assert any(text.startswith("skip at step") for text in page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link", "img"}
    assert {attributes["class"] for tag, attributes in page.tags if tag == "g"} == {"c0", "c1"}


def test_text_and_images_reach_the_run_folder_and_the_page_with_no_tracker():
    def log(run):
        run.log_text("../notes", f"{NAME} {run.step}")
        run.log_image("digit", torch.full((1, 3, 2), run.step / 12))

    runner.fit(toys.noisy(), callbacks=[runner.on("after_eval", log)])
    assert [path.read_text() for path in sorted(Path("runs/run/media").glob("*/*.txt"))] == [
        f"{NAME} {n}" for n in (4, 8, 12)
    ]
    assert np.array(Image.open("runs/run/media/digit/step-00000012.png")).tolist() == [[255, 255]] * 3
    lockstep("report", "runs/run")
    page = Page("runs/run/report.html")
    assert f"{NAME} 12" in page.texts
    assert [own["src"][:22] for tag, own in page.tags if tag in ("img", "script")] == ["data:image/png;base64,"] * 3


def test_a_million_steps_make_a_small_page_that_keeps_a_spike():
    runner.fit(toys.noisy())
    lines = (
        json.dumps({"step": step, "train/loss": 9 if step == 500_000 else 1}) + "\n"
        for step in range(10, 10**6 + 1, 10)
    )
    Path("runs/run/metrics.jsonl").write_text("".join(lines) + '{"step": 10000')
    lockstep("report", "runs/run", "--output", "page.html")
    assert Path("page.html").stat().st_size < 50_000
    assert {"1M", "8"} <= set(Page("page.html").texts)
