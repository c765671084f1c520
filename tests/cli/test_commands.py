import csv
import json
import re
import subprocess
import sys

import onnx
import pytest

import roofline
from roofline.cli import options, run
from tests.models import RESNET50, model, small_cnn

HOSTILE = ["=cmd|'/c calc'!A1", "[bold]\x1b[31m$\\frac{", "</script><img src=x onerror=alert(1)>", "@me `x` | y"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def call(*arguments, status=0):
        assert run(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status else out

    return call


@pytest.fixture
def hostile(tmp_path):
    proto = small_cnn(256, 4)  # its weights outweigh one sample, so the batch moves its layers across the ridge
    for node, name in zip((n for n in proto.graph.node if n.op_type in ("Conv", "Gemm")), HOSTILE):
        node.name = name
    onnx.save(proto, path := tmp_path / "$x^.onnx")
    return path


def test_the_summary_fits_a_screen_with_the_answer_first(cli):
    lines = cli("analyze", RESNET50, "--hw", "a100", "--batch", 32).splitlines()
    assert max(map(len, lines)) <= 80
    assert len(lines) <= 40
    assert re.search("limits? this model", lines[3])
    assert "limits: tensor cores" in "".join(lines)


def test_json_on_standard_output_is_alone_and_equals_the_api(cli):
    printed = json.loads(cli("analyze", RESNET50, "--hw", "t4", "--precision", "INT8, fp32", "--json", "-"))
    roofline.analyze(RESNET50, "t4", precision=["int8", "fp32"]).save("api.json")
    assert printed == json.loads(cli("report", "api.json", "--json", "-"))
    assert (printed["schema"], [r["precision"] for r in printed["runs"]]) == (1, ["int8", "fp32"])
    assert printed["model"]["macs"] == 4_089_184_256


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_names_stay_text_everywhere(suffix, start, cli, hostile, tmp_path):
    printed = cli(
        "analyze", hostile, "--hw", "t4", "--top", 9, "--csv", "a.csv", "--plot", f"a.{suffix}", "--json", "a.json"
    )
    assert "[bold]?[31m" in printed
    assert "\x1b" not in printed
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    with (tmp_path / "a.csv").open(newline="") as file:
        assert {f"'{HOSTILE[0]}", HOSTILE[2]} <= {row["name"] for row in csv.DictReader(file)}
    markdown = cli("diff", "a.json", "a.json", "--precision", "fp32,fp16", "--markdown", "-")
    assert r"\</script\>\<img" in markdown
    assert "@\u200bme \\`x\\` \\| y" in markdown


def test_a_sweep_plots_hostile_names(cli, hostile, tmp_path):
    assert "Where layers change" in cli(
        "sweep", hostile, "--hw", "t4,a100", "--batch", "1,64", "--plot", "s.png", "--json", "s.json"
    )
    assert len(json.loads((tmp_path / "s.json").read_text())["results"]) == 4
    assert "Sweep of" in cli("report", "s.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "Cannot read absent.onnx"),
        (["."], "Cannot read ."),
        ([RESNET50, "--precision", "fp64"], "not a precision"),
        ([RESNET50, "--shape", "input"], "write NAME:SIZES"),
        ([RESNET50, "--dim", "batch=1,2"], "roofline sweep"),
        ([RESNET50, "--plot", "a.gif"], ".png, .svg or .pdf"),
        ([RESNET50, "--html", "no/a.html"], "does not exist"),
        ([RESNET50, "--csv", RESNET50], "never overwritten"),
        ([RESNET50, "--csv", "out.json"], "Two outputs"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(arguments, message, cli, tmp_path):
    error = cli("analyze", *arguments, "--hw", "t4", "--json", "out.json", status=1)
    assert message in error
    assert (error.count("\n"), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:1x3,b:4", {"a": (1, 3), "b": (4,)}),
        ("input:0:1x8,x:1:2x2", {"input:0": (1, 8), "x:1": (2, 2)}),
        ("'in:0':1X8", {"in:0": (1, 8)}),
        ("a=[1, 3, 224]", {"a": (1, 3, 224)}),
        ("0:1x3,1:1x4", {"0": (1, 3), "1": (1, 4)}),
    ],
)
def test_shapes_as_people_type_them(text, expected):
    assert options.shapes([text]) == expected


def test_naming_an_input_again_starts_the_next_profile():
    ranges = options.ranges(["a:1", "b:1", "a:5,b:5"], ["a:2,b:2,a:6,b:6"], ["a:3,b:3", "a:7,b:7"])
    assert [profile.opt for profile in ranges] == [{"a": (2,), "b": (2,)}, {"a": (6,), "b": (6,)}]


def test_diff_sets_the_exit_status(cli):
    for name, given in {"a": ["--batch", 16], "b": ["--batch", 16, "--pin", "*=fp32"], "c": ["--batch", 1]}.items():
        cli("analyze", RESNET50, "--hw", "t4", *given, "--json", f"{name}.json")
    assert "faster" in cli("diff", "b.json", "a.json", "--fail-above", "5%")
    assert "above the limit of 5.0%" in cli("diff", "a.json", "b.json", "--fail-above", "5%", status=1)
    assert "not comparable" in cli("diff", "a.json", "c.json", "--fail-above", "5%", status=1)
    assert "not comparable" in cli("diff", "a.json", "c.json")


def test_a_latency_budget_sets_the_exit_status(cli, tmp_path):
    command = ["analyze", RESNET50, "--hw", "t4", "--json", "a.json", "--latency-budget"]
    assert "over the budget" in cli(*command, "1us", status=1)
    result = roofline.load(tmp_path / "a.json")
    recommended = result.run(result.advice.precision).ms
    cli(*command, recommended * 1.001)
    cli(*command, recommended * 0.999, status=1)
    onnx.save(model("(float[2] x) => (float[2] y)", "r = Relu(x) y = custom.Mystery(r)"), tmp_path / "m.onnx")
    assert "partial" in cli("analyze", "m.onnx", "--hw", "t4", "--latency-budget", "1s", status=1)


def test_size_and_hw(cli):
    printed = cli("size", "--params", "1B", "--tokens", "10,000", "--fps", 15, "--utilization", "50%", "--json", "-")
    assert json.loads(printed)["required_tops"] == 600
    shared = cli("size", RESNET50, RESNET50, "--fps", "30", "--fps", 5, "--cameras", "6,2", "--hw", "t4", "--json", "-")
    assert [(each["fps"], each["streams"]) for each in json.loads(shared)["models"]] == [(30, 6), (5, 2)]
    assert "A100 SXM 80 GB" in cli("hw", "list")
    assert "85.2" in cli("hw", "show", "orin")


def test_a_model_that_does_no_work(cli, tmp_path):
    onnx.save(model("(float[2] x) => (float[2] y)", "y = Identity(x)"), tmp_path / "m.onnx")
    assert "Nothing here can be timed" in cli("analyze", "m.onnx", "--hw", "t4", "--html", "a.html", "--plot", "a.png")


def test_a_later_schema_asks_for_an_upgrade(cli, tmp_path):
    (tmp_path / "r.json").write_text('{"schema": 2}')
    assert "Upgrade roofline" in cli("report", "r.json", status=1)


def test_analyze_loads_no_heavy_library():
    script = (
        f"import sys, roofline.cli; roofline.cli.run(['analyze', r'{RESNET50}', '--hw', 't4']); print(*sys.modules)"
    )
    loaded = set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "onnx" in loaded
    assert not loaded & {"matplotlib", "jinja2", "onnxruntime", "cuda", "pynvml", "tensorrt"}
