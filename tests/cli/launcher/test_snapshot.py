"""What a snapshot takes from a project, and what it leaves alone."""

import json
import os
import shutil
from pathlib import Path

import pytest

from runner.cli.launcher import snapshot
from runner.config.load import load_config
from runner.runtime.errors import InputError
from tests.support import toys

HOME = Path("runs/run")
SUMMARY = '{"status": "finished", "restarts": 0, "goodput": 1}'


def make(*names, text="x = 1"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def take(**changes):
    home = HOME.absolute()
    return snapshot.CodeSnapshot([load_config(toys.noisy(**changes))], home).write(snapshot.choose_dir(home))


def listing(place=HOME / "code"):
    """The files that were copied, and the links."""
    paths = [path for path in place.rglob("*") if path.name != ".lockstep-snapshot.json"]
    links = {str(path.relative_to(place)) for path in paths if path.is_symlink()}
    return {str(path.relative_to(place)) for path in paths if path.is_file()} - links, links


def test_source_is_copied_data_is_linked_and_runs_and_environments_are_left_out(tmp_path_factory):
    source = {"model.py", "src/deep/er/net.py", "src/deep/er/kernel.cu", "src/sizes.yaml", "data/prepare.py"}
    make(*source, "data/train.bin", "images/cats/1.png", "vendor/.nosnapshot", "vendor/big.py", ".cache/a.py")
    make("env/pyvenv.cfg", "env/lib/a.py", "envs/c/conda-meta/history", ".git/hook.py", "src/__pycache__/a.pyc")
    make("old/a/config.yaml", "old/a/export/modeling.py")
    make("old/a/summary.json", text=SUMMARY)
    make("data/all.json", text="0" * 100_001)
    make(*(f"shards/{number}.txt" for number in range(2001)), "shards/download.py")
    make((shared := tmp_path_factory.mktemp("shared")) / "common.py")
    Path("shared").symlink_to(shared)
    Path("src/up").symlink_to(Path.cwd())
    Path("gone.py").symlink_to("nowhere")
    Path("model.py").chmod(0o600)

    assert "not frozen: .cache, images, shards, vendor" in take()
    links = {"data/train.bin", "data/all.json", "images", "vendor", ".cache", "shards"}
    assert listing() == (source | {"shared/common.py"}, links)
    assert (HOME / "code/images/cats/1.png").samefile("images/cats/1.png")
    assert (HOME / "code/model.py").stat().st_mode & 0o777 == 0o600
    assert "the same as in the last" in take()
    shutil.copytree(HOME, tmp_path_factory.mktemp("copy") / "run")  # which follows links, and would never end in a loop


def test_folders_outside_the_working_one_keep_their_places(monkeypatch):
    make("repo/src/net.py", "repo/trials/task.py", "lib/util.py", "other/private.py")
    origin = {"url": Path("repo").absolute().as_uri(), "dir_info": {"editable": True}}
    make("site/net-1.dist-info/direct_url.json", text=json.dumps(origin))
    monkeypatch.syspath_prepend(Path("site").absolute())
    top = Path.cwd()
    monkeypatch.chdir("repo/trials")
    take(import_paths=["../../lib"])
    assert listing() == ({"repo/src/net.py", "repo/trials/task.py", "lib/util.py"}, set())
    assert snapshot.copies_in(HOME / "code")[str(top / "lib")] == str(HOME / "code/lib")


def test_a_new_snapshot_says_what_changed_and_replaces_only_its_own_files(capsys):
    make("kept.py", "edited.py", "dropped.py", HOME / "config.yaml", HOME / "code/mine.py")
    make(HOME / "summary.json", text=SUMMARY)
    take()
    assert listing() == ({"mine.py"}, set())
    manifest = HOME / "code-2/.lockstep-snapshot.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"lockstep": "0.0.1"}))
    snapshot.copies_in(manifest.parent)
    assert "submitted with Lockstep 0.0.1" in capsys.readouterr().err

    make("edited.py", "new.py", HOME / "code-2/__pycache__/kept.pyc", text="x = 2")
    Path("dropped.py").unlink()
    *files, version = take().partition("Since the last snapshot:\n")[2].splitlines()
    assert files == ["  removed dropped.py", "  changed edited.py", "  added new.py"] and "from 0.0.1" in version
    assert listing(HOME / "code-2") == ({"kept.py", "edited.py", "new.py"}, set())

    make(HOME / "code-2/written-by-the-job.bin")
    take()
    assert (HOME / "code-2/written-by-the-job.bin").exists() and (HOME / "code-3/kept.py").exists()


def test_a_file_that_was_edited_in_a_snapshot_is_not_replaced():
    make("model.py")
    take()
    make(HOME / "code/model.py", text="mended by hand")
    take()
    assert (HOME / "code/model.py").read_text() == "mended by hand" and (HOME / "code-2/model.py").exists()


def test_settings_with_a_secret_are_not_copied():
    make("job.yaml", text="train: {steps: 1}\ntask:\n  credentials:\n    login: made-up-one\n")
    make("keys.toml", text='api_key = "made-up-two"')
    make("clean.yaml", text="token: ${HUB_TOKEN}\neos_token: end\n")
    snapshot.CodeSnapshot([load_config("job.yaml")], HOME.absolute()).write(HOME.absolute() / "code")
    assert listing() == ({"clean.yaml"}, {"keys.toml"})


@pytest.mark.parametrize(("files", "size"), [(2, 50_000_001), (10_001, 0)])
def test_too_much_is_refused_with_a_way_out_that_works(files, size):
    make("a.py", "z.py")
    for number in range(files):
        make(name := f"vendor/{number // 1000}/{number}.py")
        os.truncate(name, size)
    with pytest.raises(InputError, match=r"100 MB or 10,000 files.*/vendor\. .*\.nosnapshot.*slurm.snapshot=false"):
        take()
    assert not HOME.exists()
    make("vendor/.nosnapshot")
    take()
    assert listing() == ({"a.py", "z.py"}, {"vendor"})
