"""Rules of the code's structure that import-linter cannot state."""

import ast

from runner.config.schema import TrainSection
from runner.config.strategies import traits_of
from tests.support.commands import ROOT

STRATEGIES = set(TrainSection.model_json_schema()["properties"]["strategy"]["enum"])


def choices_by_strategy(source):
    """Yield each comparison, look-up or method call in which `x.strategy` or a strategy's name decides."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue):
            if any(isinstance(part, ast.Constant) and part.value in STRATEGIES - {"auto"} for part in ast.walk(node)):
                yield ast.unparse(node)
        elif (isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith(".strategy")) or (
            isinstance(node, ast.Subscript) and ast.unparse(node.slice).endswith(".strategy")
        ):
            yield ast.unparse(node)


def test_only_config_and_distributed_choose_by_a_strategys_name():
    folders = {
        path.relative_to(ROOT / "runner").parts[0]
        for path in ROOT.glob("runner/**/*.py")
        if any(choices_by_strategy(path.read_text()))
    }
    assert folders == {"config", "distributed"}


def test_every_strategy_has_traits():
    assert {name for name in STRATEGIES if traits_of(name).shards_weights} == {"zero3", "fsdp"}
