"""The generated docs."""

from runner.config.write_docs import json_schema, reference
from tests.support.commands import ROOT


def test_the_schema_and_the_reference_are_not_stale():
    assert (ROOT / "docs/config.schema.json").read_text() == json_schema(), "run make docs"
    assert (ROOT / "docs/config-reference.md").read_text() == reference(), "run make docs"
