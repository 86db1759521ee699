"""The built-in metrics of real tasks, `verify` with a metric, and the causes that it names."""

import pytest
import torch
from torch import nn

import tosac
from several_methods import Talker, talking
from toolkit import INTEGER, Net, build, draw, settled
from tosac.cli import main
from tosac.compiler.metrics import METRICS

# A cat, its duplicate, a dog on top of it, a far dog, and four boxes of nothing.
CORNERS = torch.tensor(
    [[10.0, 10, 50, 50], [12, 11, 51, 50], [10, 10, 50, 50], [200, 200, 230, 240], *[[0, 0, 9, 9]] * 4]
)
SCORES = torch.tensor([[0.9, 0.1], [0.8, 0.1], [0.1, 0.7], [0.1, 0.6], *[[0.1, 0.1]] * 4])


def centred(corners):
    return torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)


FORMS = {
    "joined": lambda corners, scores: torch.cat([corners, scores], 1)[None],
    "centres_transposed": lambda corners, scores: torch.cat([centred(corners), scores], 1).T[None],
    "apart_as_logits": lambda corners, scores: {"scores": scores.logit()[None], "boxes": corners[None]},
    "score_and_class": lambda corners, scores: torch.cat([corners, *scores.max(1, keepdim=True)], 1),
    "three_outputs": lambda corners, scores: (corners, *scores.max(1)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_detections_are_matched_by_class_and_overlap(form):
    def f1(corners, scores):
        return METRICS["detections"]([form(CORNERS, SCORES)], [form(corners, scores)])

    last_moved = CORNERS + 25 * (torch.arange(8) == 3)[:, None]
    last_lost = SCORES * torch.where(torch.arange(8) == 3, 0.3, 1.0)[:, None]
    assert f1(CORNERS + 1, SCORES * 0.9) == 1
    assert f1(CORNERS, SCORES[[1, 0, *range(2, 8)]]) == 1  # The duplicate wins.
    assert f1(CORNERS, last_lost) == pytest.approx(2 * 2 / 5)
    assert f1(last_moved, SCORES) == pytest.approx(2 * 2 / 6)
    assert f1(CORNERS, SCORES * 0.1) == 0


def test_detections_need_boxes():
    with pytest.raises(tosac.TosacError, match="needs boxes with scores"):
        build(settled(nn.Linear(4, 3)), draw((1, 4)), INTEGER, metric="detections", min_metric=0.9)


def test_quiet_sound_counts_as_much_as_loud_sound():
    loud, quiet, silent = (torch.full((1, 256), level) for level in (1.0, 0.01, 0.0))
    expected = [loud, quiet, silent]
    assert METRICS["segmental-snr"](expected, [x + 0.01 for x in expected]) == pytest.approx((35 + 0) / 2, abs=0.01)


def test_the_next_token_is_judged_at_each_position():
    logits = torch.eye(4)[None]
    assert METRICS["next-token"]([logits], [logits[:, [0, 1, 2, 2]]]) == 0.75


@pytest.fixture(scope="module")
def classifier():
    model = settled(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))
    return model, build(model, draw((1, 8), count=64), INTEGER)


def test_a_metric_has_the_last_word_on_what_it_scores(classifier):
    model, compiled = classifier
    data = [2.5 * x for (x,) in draw((1, 8), count=32, seed=1)]
    agreement = sum(int(model(x).argmax() == compiled(x).argmax()) for x in data) / 32
    assert not compiled.verify(data).passed
    result = compiled.verify(data, metric="top-1", min_metric=agreement)
    assert result.passed and result.metrics[0].score == agreement
    assert not compiled.verify(data, metric="top-1", min_metric=agreement, min_sqnr_db=30).passed
    assert "FAILED: top-1 under" in str(compiled.verify(data, metric="top-1", min_metric=agreement + 0.01))


def test_methods_are_held_to_their_own_metrics():
    _, methods = talking(Talker())
    compiled = tosac.compile_methods(methods, target=INTEGER, check=False)
    data = {name: each[2] for name, each in methods.items()}
    (result,) = compiled.verify(data, metric={"speak": "cosine"}, min_metric=0.99).metrics
    assert result.name == "speak.cosine" and 0.99 < result.score < 1


def test_a_saved_bundle_is_held_to_a_metric(tmp_path, capsys):
    from tosac.examples import small_cnn

    model, inputs, samples = small_cnn()
    tosac.compile(model, inputs, target=INTEGER, calibration=samples, check=False).save(tmp_path)
    command = ["verify", str(tmp_path), "--model", "tosac.examples:small_cnn", "--metric", "cosine", "--min-metric"]
    for least, code in (("0.9", 0), ("1", 1)):
        with pytest.raises(SystemExit) as stop:
            main([*command, least])
        assert (stop.value.code or 0) == code and "cosine: 0.9" in capsys.readouterr().out


def test_data_in_other_units_is_named_as_clipped(classifier):
    _, compiled = classifier
    data = [x for (x,) in draw((1, 8), count=16, seed=1)]
    assert not compiled.verify(data).clipped
    result = compiled.verify([9.81 * x for x in data])
    assert [each.name for each in result.clipped] == ["input", "output"] and result.clipped[0].share > 0.6
    assert "input is clipped: it spans" in str(result)


def test_a_state_makes_no_decisions():
    """One value is far below the rest, so rounding changes which of those is largest."""
    model = settled(Net(lambda x, state: (x.tanh(), 0.1 * x + 0.5 * state - 100 * (torch.arange(32) == 0))))
    samples = draw((1, 32), lambda: torch.zeros(1, 32), count=32)
    (warning,) = build(model, samples, INTEGER, tie={"inputs_1": "output1"}, check=True).report.warnings
    assert warning.startswith("output1 is only") and "decisions" not in warning
