"""The manual's commands, sample outputs and links, taken from its pages."""

import os
import re
import shlex

import click
import pytest

from docs.refresh import PAGES, ROOT, SAMPLE, refreshed, run_script, scratch_folder
from roofline.cli import app

TEXTS = {page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8") for page in PAGES}
JOBS = [name for name in TEXTS if name.startswith("docs/jobs/")]


def blocks(text, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "```text output" in text])
def test_sample_outputs_are_fresh(name):
    pytest.importorskip("PIL")
    text = TEXTS[name]
    assert len(SAMPLE.findall(text)) == text.count("```text output"), "an output must follow its commands"
    assert refreshed(text) == text, "run `python -m docs.refresh`, and check that the prose still fits"


@pytest.mark.skipif(not os.environ.get("CI"), reason="takes a minute; set CI=true")
@pytest.mark.parametrize("name", JOBS)
def test_a_worked_job_runs_from_start_to_end(name):
    """But for the blocks fenced as `sh gpu`."""
    with scratch_folder() as folder:
        for script in blocks(TEXTS[name], "sh"):
            run_script(script, folder)
            outputs = re.findall(r"(?:-o|--json|--html|--plot) (\S+)", script)
            assert all((folder / output).stat().st_size for output in outputs)


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "```sh" in text])
def test_every_command_has_valid_options(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "".join(blocks(TEXTS[name], "sh(?: gpu)?")).replace("\\\n", " ")
    for line in re.findall(r"(?:^|&& )roofline (.*?)(?: 2?>| \|| &&|$)", script, re.MULTILINE):
        command, words = app, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        assert command.make_context("roofline", words).args == []


def test_the_annotations_quote_the_output():
    text = TEXTS["docs/reading.md"]
    output = " ".join(SAMPLE.search(text)["output"].split())
    quoted = re.findall(r"^\| `([^`]+)` \|", text, re.MULTILINE)
    assert len(quoted) > 10
    assert [words for words in quoted if words not in output] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", TEXTS)
def test_links_lead_somewhere(name):
    page = ROOT / name
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(TEXTS[name])):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [name for name in TEXTS if name != "README.md" and f"({name})" not in TEXTS["README.md"]] == []
