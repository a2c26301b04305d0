"""What earlier releases stored is seen in today's form, and is not changed by being read."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner.checkpoint import manifest
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.lineage import Lineage
from runner.checkpoint.migrate import read_values
from runner.runtime.run_folder import RunFolder
from runner.tools.evaluate import evaluate
from runner.tools.export import export
from tests.support import toys
from tests.support.commands import ROOT
from tests.support.runs import contents, lines

FIXTURES = ROOT / "tests/fixtures"
STORED_RUNS = ["format-1", "format-2", "released/ddp", "released/fsdp", "released/zero2"]


def rewrite_values(checkpoint, change):
    """Make a checkpoint whose values.json has another text, as an earlier release would have written it."""
    path = checkpoint / manifest.VALUES
    path.write_text(change(path.read_text()))
    files = manifest.describe(checkpoint / name for name in manifest.listed_files(checkpoint))
    manifest.write(checkpoint, Lineage.of(checkpoint).step, files)


def test_every_stored_checkpoint_has_the_entries_of_a_new_ones_about():
    runner.fit(toys.noisy(), callbacks=[toys.interrupt_at(3)])
    new = Checkpoint(Path("runs/run/checkpoints/step-00000003"))["about"]
    assert not new["omits_initial_weights"] and not new["has_unlisted_exports"]
    for name in STORED_RUNS:
        old = Checkpoint(FIXTURES / name / "checkpoints/step-00000005")["about"]
        assert new.keys() - old.keys() <= {"reading"}, name
        assert new["provenance"].keys() == old["provenance"].keys(), name
        assert old["omits_initial_weights"] == old["has_unlisted_exports"] == (name != "format-2")


@pytest.mark.parametrize("name", ["format-2", "released/ddp"])
def test_reading_and_a_refused_launch_change_no_file(name):
    shutil.copytree(FIXTURES / name, "old")
    before = contents("old")
    evaluate("old/config.yaml", "5", ["work_dir=."])
    export(Path("old"), "last", Path("exported"))
    assert contents("old") == before
    with pytest.raises(runner.InputError, match="seed"):
        runner.fit("old/config.yaml", overrides=["work_dir=.", "seed=99"])
    assert {path: content for path, content in contents("old").items() if path.name != ".lock"} == before


def test_a_resume_leaves_the_stored_checkpoint_as_it_is():
    shutil.copytree(FIXTURES / "released/ddp", "old")
    before = contents("old/checkpoints/step-00000005")
    runner.fit("old/config.yaml", overrides=["work_dir=.", "checkpoint.keep=9"])
    assert contents("old/checkpoints/step-00000005") == before


@pytest.mark.parametrize("damage", ["later lines", "a lost line"])
def test_a_curve_is_cut_or_mended_by_a_checkpoint_that_has_only_its_length(damage, capsys):
    shutil.copytree(FIXTURES / "released/ddp", "old")
    path = Path("old/metrics.jsonl")
    stored = path.read_bytes().splitlines(keepends=True)
    kept = stored if damage == "later lines" else stored[1:]
    path.write_bytes(b"".join(kept) + b'{"step": 6, "stale": 1}\n{"step": 7, "to')
    runner.fit("old/config.yaml", overrides=["work_dir=."])
    assert path.read_bytes().startswith(b"".join(kept))
    assert not any("stale" in line for line in lines("old"))
    assert ("lacks lines" in "".join(capsys.readouterr())) == (damage == "a lost line")


def test_callbacks_are_numbered_from_the_first_that_has_state():
    stored = {"Summary-2": "a", "Summary-3": "b", "Tally": "c", "Tally-2": "d"}
    values = read_values(json.dumps({f"state/callbacks/{name}": state for name, state in stored.items()}).encode())
    assert {name.removeprefix("state/callbacks/"): state for name, state in values.items()} == {
        "Summary": "a",
        "Summary-2": "b",
        "Tally": "c",
        "Tally-2": "d",
    }


def test_rewinds_that_are_only_steps_get_ids_in_memory():
    folder = RunFolder(Path())
    stored = '{"run_id": "0", "rewinds": [4, {"step": 2, "id": "ab"}]}'
    folder.identity.write_text(stored)
    assert folder.read_identity()["rewinds"] == [{"step": 4, "id": "0"}, {"step": 2, "id": "ab"}]
    assert folder.identity.read_text() == stored


class Mean(runner.Task):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (batch["number"] - self.mean).square().mean()


def test_a_run_on_json_lines_resumes_on_records_with_its_scores():
    Path("a.jsonl").write_text("".join(f'{{"number": {-number}}}\n' for number in range(8)))
    records = {"_target_": "runner.datasets.Records", "path": "a.jsonl"}
    config = {
        "task": {"_target_": f"{__name__}.Mean"},
        "data": {"train": records, "val": records, "batch_size": 2},
        "train": {"steps": 4},
        "eval": {"every_steps": 1},
        "run_dir": "old",
    }
    runner.fit(config, callbacks=[toys.interrupt_at(2)])
    folder = RunFolder(Path("old"))
    rewrite_values(folder.checkpoint(2), lambda text: text.replace("datasets.Records", "datasets.JsonLines"))
    assert runner.fit(config).step == 4
    assert sorted(Lineage.of(folder.checkpoint(4)).ranked_steps()) == [1, 2, 3, 4]
