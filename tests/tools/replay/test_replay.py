"""`lockstep replay`."""

import io
import re
from pathlib import Path

import pytest
import torch

import runner
from runner.runtime.errors import InputError
from runner.tools.replay.replay import replay
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.exact import mixed
from tests.support.runs import contents, curve, summary

KEPT = "checkpoint.every_steps=4", "checkpoint.keep=9"


def rows(output, title):
    """The cells of the table whose header begins with `title`."""
    table = output.partition(f"\n{title}")[2].partition("\n\n")[0]
    return [line.split() for line in table.splitlines()[1:]]


def test_a_step_of_an_exact_sharded_run_is_replayed_on_one_process_and_on_several(fit_on, on, capsys):
    run = fit_on(3, mixed(precision="fp16"), *KEPT, "train.strategy=fsdp").run_dir
    before, _ = contents(run), capsys.readouterr()
    assert replay(run, 5, []) == 0
    alone = capsys.readouterr().out
    assert "steps 5 to 6 from step-00000004, on 1 process under ddp" in alone
    assert "Reproduced bit for bit" in alone
    assert [row[:2] for row in rows(alone, "MICRO-BATCH")] == [["0", "0"], ["1", "1"], ["2", "2"], ["3", "0"]]
    assert [row[0] for row in rows(alone, "STEP")] == ["5", "6"]
    assert on(2, lambda: replay(run, 5, [])) == [0, 0]
    assert capsys.readouterr().out == alone.replace("1 process under ddp", "2 processes under fsdp")
    assert contents(run) == before


def test_an_exact_step_of_an_earlier_release_is_compared_within_a_tolerance(capsys):
    run = runner.fit(mixed(), overrides=KEPT).run_dir
    history, curve = run / "history.jsonl", run / "metrics.jsonl"
    history.write_text(history.read_text().replace('"exact_sum"', '"unknown"'))
    curve.write_text(re.sub(r'"fingerprint": "\w+"', f'"fingerprint": "{0:016}"', curve.read_text()))
    assert replay(run, 5, []) == 0
    assert "An earlier release made these steps" in capsys.readouterr().out


@pytest.mark.parametrize("processes", [1, 2])
def test_each_micro_batchs_loss_and_norm_and_the_largest_gradients_are_plain_torchs(fit_on, on, capsys, processes):
    run = fit_on(2, toys.language(), "train.strategy=zero3").run_dir
    assert on(processes, lambda: replay(run, 2, [])) == [0] * processes
    output = capsys.readouterr().out
    assert re.search(r"Reproduced (within 0.1%|bit for bit)", output)

    states = []
    task, _ = toys.plain_language(
        after_step=lambda task: states.append({k: v.clone() for k, v in task.state_dict().items()})
    )
    task.load_state_dict(states[0])
    batches = [toys.whole([toys.Sentences(23)[index] for index in part]) for part in torch.arange(11, 22).split(3)]
    for row, batch in zip(rows(output, "MICRO-BATCH"), batches, strict=True):
        task.zero_grad()
        (loss := task(batch)["loss"]).backward()
        expected = [int(task.weight(batch)), loss.item(), torch.nn.utils.clip_grad_norm_(task.parameters(), 1e9).item()]
        assert list(map(float, row[2:])) == pytest.approx(expected, rel=1e-4)
    task.zero_grad()
    task(toys.whole([toys.Sentences(23)[index] for index in range(11, 22)]))["loss"].backward()
    norms = {name: each.grad.norm().item() for name, each in task.named_parameters() if each.requires_grad}
    largest = dict(sorted(norms.items(), key=lambda item: -item[1])[:5])
    assert {row[0]: float(row[1]) for row in rows(output, "PARAMETER")} == pytest.approx(largest, rel=1e-4)


def test_what_a_bad_device_did_is_not_reproduced(capsys):
    glitch = runner.on("before_step", lambda run: run.batch[0]["tokens"].zero_(), when=lambda run, _: run.step == 4)
    run = runner.fit(mixed(), overrides=KEPT, callbacks=[glitch]).run_dir
    assert (replay(run, 3, []), replay(run, 5, []), replay(run, 7, [])) == (0, 1, 1)
    assert f"NOT REPRODUCED: at step 6, train/loss was {curve(run)[1]}, and is" in capsys.readouterr().out
    with pytest.raises(InputError, match="has 8 steps"):
        replay(run, 9, [])


def test_a_step_is_replayed_as_its_own_launch_made_it(capsys):
    runner.fit(mixed(), overrides=[*KEPT, "log.every_steps=2"], callbacks=[toys.interrupt_at(5)])
    later = "optimizer.lr=0.5", "train.allow_changes=[optimizer]", "train.skip_steps=[7]"
    run = runner.fit(mixed(), overrides=[*KEPT, *later]).run_dir
    assert [replay(run, step, []) for step in (2, 7)] == [0, 0]
    assert "Step 7 makes no update" in capsys.readouterr().out


def test_the_debugger_stops_in_the_tasks_forward_pass(monkeypatch, capsys):
    run = runner.fit(mixed()).run_dir
    monkeypatch.setattr("sys.stdin", io.StringIO("p batch['tokens'].tolist()\nc\n"))
    assert replay(run, 2, [], stop_in=3) == 0
    assert str(toys.Sentences(23).tokens[20:22, :-1].tolist()) in capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n"))
    assert replay(run, 2, [], stop_in=0) == 75


def test_a_spike_is_found_replayed_and_skipped_from_the_command_line():
    run = runner.fit(mixed(), overrides=KEPT).run_dir
    assert "Reproduced bit for bit" in lockstep("replay", run, "--step=6", "--processes=2")
    assert "Give only one of" in lockstep("replay", run, "--step=6", "--processes=2", "--debug", code=2)
    lockstep("rewind", run, "--checkpoint=4")
    skipped = runner.fit(mixed(), overrides=[*KEPT, "train.skip_steps=[6]"]).fingerprint
    assert skipped == runner.fit(mixed(skip_steps=[6]) | {"name": "planned"}).fingerprint
    assert summary(Path("runs/planned"))["step"] == 8
