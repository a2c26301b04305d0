"""The page around the charts. It has no script and loads nothing, and every value in it is escaped."""

from pathlib import Path
from typing import Any

import jinja2

from runner import console
from runner.report import chart


def render(title: str, charts: list[chart.Chart], **sections: Any) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["duration"] = console.duration
    template = environment.from_string(Path(__file__).with_name("page.html.j2").read_text())
    return template.render(title=title, charts=[each for each in charts if each.series], box=chart, **sections)
