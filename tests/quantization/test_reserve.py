"""What is written when the plan that was picked fails its certificate."""

import json
from dataclasses import replace

import pytest

import roofline
from roofline.quantization.check import Checker
from tests.quantization.machine import Machine
from tests.quantization.test_measure import NAMES, chain, normal, origins, raising


@pytest.fixture
def certified_at(monkeypatch, tmp_path):
    """Quantizes with these certificates, in turn: each is a loss and its sampling error. The tolerance is 20%."""

    def quantize(*certificates, **options):
        certify, left = Checker.certify_session, list(certificates)

        def given(checker, session, **kind):
            real = certify(checker, session, **kind)
            if not left:
                return real
            loss, error = left.pop(0)
            return replace(real, accuracy=replace(real.accuracy, loss=loss), cautious_loss=loss + error)

        monkeypatch.setattr(Checker, "certify_session", given)
        usual = {"samples": {"x": normal(12, 128, 8, 8)}, "hw": "t4", "batch": 256, "tolerance": 0.2, "task": "tensors"}
        return roofline.quantize(chain(), tmp_path / "out.onnx", **usual | {"repair": False} | options)

    return quantize


def test_the_plan_itself_needs_no_room_for_chance(certified_at):
    assert certified_at((0.19, 0.1)).int8_layers == tuple(NAMES)


def test_the_reserve_has_half_the_estimated_loss(certified_at, tmp_path):
    result = certified_at((0.21, 0), (0.1, 0.09), cache=(cache := tmp_path / "cache.json"))
    kept = sum(result.sensitivity[name] for name in result.int8_layers) / sum(result.sensitivity.values())
    assert len(result.int8_layers) == 2  # five like layers
    assert 0.3 < kept <= 0.5
    assert set(result.moved_back) == set(NAMES) - set(result.int8_layers)
    assert result.accuracy.loss == 0.1
    assert "with a loss of 21.00%" in result.verdict[1]
    assert "This safer one held" in result.verdict[1]
    assert set(json.loads(cache.read_text())["checked"]) == set(result.int8_layers)
    assert certified_at(cache=cache, samples=None).int8_layers == result.int8_layers


def test_a_reserve_that_may_pass_by_chance_is_not_written(certified_at):
    result = certified_at((0.21, 0), (0.1, 0.11))
    assert result.precision == "fp16"
    assert "safer" not in " ".join(result.verdict)


def test_pinned_layers_stay_in_the_reserve(certified_at):
    assert "conv2" in certified_at((0.21, 0), (0.1, 0), pin={"conv2": "int8"}).int8_layers


def test_with_measure_the_reserve_is_built_and_timed(certified_at, monkeypatch, tmp_path):
    machine = Machine().install(monkeypatch, tmp_path)
    result = certified_at((0.21, 0), (0.1, 0), measure=True)
    assert origins(result) == ["baseline", "plan", "rebuild", "rebuild", "reserve"]
    assert [engine.written for engine in result.measurement.engines] == [False, False, False, False, True]
    assert result.measurement.measured_ms == machine.ms(NAMES, set(result.int8_layers)) < 5


@pytest.mark.parametrize(
    "habits",
    [
        {"reformat_ms": 1.2},  # the whole plan still wins, but two layers do not pay for a reformat
        {"before_build": raising(3, roofline.RooflineError("No tactic."))},
        {"before_build": raising(3, KeyboardInterrupt)},
    ],
)
def test_a_reserve_with_no_engine_that_beats_fp16_is_not_written(habits, certified_at, monkeypatch, tmp_path):
    Machine(**habits).install(monkeypatch, tmp_path)
    result = certified_at((0.21, 0), measure=True, time_budget_s=1e-9)
    assert (result.precision, result.measurement.measured_ms) == ("fp16", 5)
