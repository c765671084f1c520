import subprocess
import sys

import click
import onnx
import pytest

from roofline.cli import run
from roofline.report.text import styled
from tests.models import RESNET50, small_cnn


@pytest.mark.parametrize(("colour", "code"), [("#000000", 16), ("#D70000", 160), ("#5F87AF", 67), ("#FFFFFF", 231)])
def test_a_colour_takes_its_number_in_xterms_palette(colour, code):
    assert styled("a", colour) == f"\x1b[38;5;{code}ma\x1b[0m"


def test_a_terminal_gets_our_styles_and_none_from_a_name(tmp_path, capsys, monkeypatch):
    proto = small_cnn(256, 4)
    for node in proto.graph.node:
        node.name += "\x1b[31m"
    onnx.save(proto, path := tmp_path / "model.onnx")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    pages = []
    for no_colour in ("", "1"):
        monkeypatch.setenv("NO_COLOR", no_colour)
        assert run(["analyze", str(path), "--hw", "a100"]) == 0
        pages.append(capsys.readouterr().out)
    coloured, plain = pages
    assert "\x1b[1m" in coloured and "\x1b[31m" not in coloured
    assert click.unstyle(coloured) == plain and "?[31m" in plain


def test_analyze_loads_no_library_that_it_does_not_use():
    script = "import sys; from roofline.cli import run; run(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    command = [sys.executable, "-c", script, "analyze", RESNET50, "--hw", "a100"]
    loaded = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=RESNET50.parent.parent
    ).stderr.split()
    assert "onnx" in loaded
    assert {"jinja2", "matplotlib", "onnx_ir", "onnxruntime", "PIL", "rich", "scipy", "sympy"}.isdisjoint(loaded)
