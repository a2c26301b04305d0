"""The snippets in the README and the docs: Python is run, configs are checked, and commands are parsed."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from runner.cli.main import app
from runner.setup.check import load_checked
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_snippets_work(page):
    Path("examples").symlink_to(ROOT / "examples")
    Path("base.yaml").write_text("extends: gpt\ndata: {val: null}\n")  # what a part of a config is checked within
    namespace = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        named = re.match(r"# (\w+\.\w+)\n", code)
        if named:
            Path(named[1]).write_text(code)
        if language == "python" and not named:
            exec(code, namespace)
        elif language == "yaml":
            Path("part.yaml").write_text(code if named or "extends:" in code else f"extends: base.yaml\n{code}")
            load_checked("part.yaml")
        elif language == "sh":
            for line in re.findall(r"^lockstep (.*)", code, re.M):
                parse(*shlex.split(line, comments=True))


def parse(name, *arguments):
    context = typer.main.get_command(app).commands[name].make_context(name, list(arguments))
    if "config" in context.params:
        load_checked(context.params["config"], context.args)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
