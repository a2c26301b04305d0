"""Control groups' limits, from files laid out as the kernel lays them out."""

import psutil
import pytest

from runner.runtime.process import available_memory

VERSION_2 = {
    "job/memory.max": "1000",
    "job/memory.stat": "anon 300\nfile 600",
    "job/step/memory.max": "max",
    "job/step/memory.stat": "anon 100\nfile 0",
}
VERSION_1 = {"memory/job/memory.limit_in_bytes": "1000", "memory/job/memory.stat": "rss 1\ntotal_rss 300"}


@pytest.mark.parametrize(("groups", "files"), [("0::/job/step", VERSION_2), ("3:cpu:/\n2:memory:/job/step", VERSION_1)])
def test_a_jobs_limit_counts_and_its_page_cache_does_not(groups, files, tmp_path):
    for name, content in {"groups": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert available_memory(tmp_path / "groups", tmp_path) == 700


def test_without_groups_it_is_the_machines(tmp_path):
    assert 1000 < available_memory(tmp_path / "none", tmp_path) <= psutil.virtual_memory().total
