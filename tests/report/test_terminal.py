from click import unstyle

import roofline
from roofline.report.terminal import render
from roofline.report.text import wrapped
from tests.models import small_cnn


def test_a_longer_list_of_advice_has_its_commands(resnet):
    command = resnet.advice.findings[0].command
    assert command not in unstyle(render(resnet))
    assert unstyle(render(resnet, top=30)).count(f"    {command}\n") == 1


def test_a_number_keeps_its_unit():
    assert wrapped("it saves 400 µs", 13) == ["it saves", "400 µs"]


def test_a_run_that_only_repeats_another_is_named_and_not_shown():
    result = roofline.analyze(small_cnn(), "t4", precision="fp32,as-is")
    assert [run.precision for run in result.distinct_runs()] == ["fp32"]
    assert "AS-IS the same as FP32" in unstyle(render(result))
