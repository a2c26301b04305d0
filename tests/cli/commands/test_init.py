"""`lockstep init`."""

from tests.support.commands import lockstep, run


def test_init_writes_a_project_whose_test_passes():
    lockstep("init", "mine")
    assert "1 passed" in run("pytest", "-q", "-p", "no:cacheprovider", cwd="mine")
    assert "already exists" in lockstep("init", "mine", code=2)
