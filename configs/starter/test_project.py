import math
from pathlib import Path

import runner


def test_it_trains_in_debug_mode() -> None:
    result = runner.fit(Path(__file__).with_name("project.yaml"), debug=True)
    assert result.status == "finished"
    assert math.isfinite(result.metrics["val/loss"])
