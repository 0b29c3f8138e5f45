"""Runs the manual.

The blocks of a page that are tagged `sh test` or `python test` run in order, in the folder of the
`project` fixture. A block tagged `file=NAME` is written to that file.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.product.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+) (test|file=\S+)\n(.*?)^```$", re.M | re.S)
# In a block that is only plain `qir` commands, they run in this process, which saves starting up.
PLAIN = re.compile(r"qir [^|&;<>$`]*")


def blocks(page):
    return BLOCK.findall(page.read_text("utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_examples_run(page, project, cli, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {}
    for language, tag, text in blocks(page):
        commands = text.replace("\\\n", "").strip().split("\n")
        if tag != "test":
            Path(tag.removeprefix("file=")).write_text(text, "utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif all(map(PLAIN.fullmatch, commands)):
            for command in commands:
                result = cli(*shlex.split(command, comments=True)[1:])
                assert result.code == 0, f"{command}\n{result.err}"
        else:
            subprocess.run(["bash", "-eo", "pipefail", "-c", text], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
