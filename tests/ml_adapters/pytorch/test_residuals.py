"""Whatever an API does to a model's outputs, the residuals are the change that the mark made."""

import pytest
import torch

from ml_adapters.pytorch.outputs.reader import RELATED
from ml_adapters.pytorch.outputs.residuals import Batch, calibrate
from tests.ml_adapters.pytorch.test_outputs import top
from tests.seeds import shifted
from zkcred.errors import MalformedInput

FORMS = {
    "logits": lambda z: z,
    "log-probabilities": lambda z: z.log_softmax(1),
    "probabilities": lambda z: z.softmax(1),
    "sigmoids": lambda z: z.sigmoid(),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(shifted(0))


def centred(values, given):
    values = values.where(given, torch.nan)
    return (values - values.nanmean(1, keepdim=True)).nan_to_num()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("classes", "shown"), [(10, 10), (10, 3), (40, 5), (1000, 5)])
def test_residuals_follow_the_change_at_any_level_of_the_logits(form, classes, shown):
    for level in (-8, -6, -4, 0, 1, 4):
        base = level + torch.randn(128, classes)
        change = 0.02 * torch.randn_like(base) + 0.04 * torch.randn(128, 1)
        batch = Batch(None, top(FORMS[form](base + change), shown))
        comparison, fit, _ = calibrate([(base, batch)])
        residuals, given = comparison.compare(base, batch).residuals, batch.numbers.isfinite()
        likeness = torch.cosine_similarity(centred(residuals, given), centred(change, given))
        assert likeness.mean() > 0.8, level
        assert fit > RELATED


def test_a_level_that_all_outputs_share_is_no_sign_of_the_same_model():
    base, unrelated = 10 + torch.randn(2, 32, 64)
    _, fit, _ = calibrate([(base, Batch(None, unrelated))])
    assert fit < 0.1


def likeness(serve, base):
    """Of the residuals to a faint change of `base`, both as the backward pass would take them."""
    change = 0.003 * torch.randn_like(base)
    batch = Batch(None, serve(base + change))
    comparison, _, _ = calibrate([(base, batch)])
    compared = comparison.compare(base.requires_grad_(), batch)
    (gradient,) = torch.autograd.grad(compared.outputs, base, compared.residuals)
    change = change.where(gradient != 0, 0)
    return float(torch.cosine_similarity(gradient.ravel(), change.ravel(), 0))


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, 1e9])
@pytest.mark.parametrize("form", ["probabilities", "sigmoids"])
def test_a_masked_number_rules_out_no_form(form, mask):
    def serve(z):
        return top(FORMS[form](z), 5).nan_to_num(mask)

    assert likeness(serve, torch.randn(128, 40)) > 0.7


@pytest.mark.parametrize("serve", [FORMS["logits"], FORMS["probabilities"]])
def test_a_class_that_the_module_masks_spoils_no_gradient(serve):
    base = torch.randn(128, 40).index_fill(1, torch.tensor([3]), -torch.inf)
    assert likeness(serve, base) > 0.7


def test_rows_that_repeat_one_number_are_gaps():
    base, refused = torch.randn(128, 10), torch.arange(128)[:, None] % 3 == 0
    assert likeness(lambda z: z.softmax(1).masked_fill(refused, 0.1), base) > 0.7
    with pytest.raises(MalformedInput, match="no two numbers"):
        calibrate([(base.detach(), Batch(None, torch.full_like(base, 0.1)))])


@pytest.mark.parametrize(("shown", "refusal"), [(10, -1), (1, 0.1)])
def test_a_row_that_repeats_one_number_rules_out_no_form(shown, refusal):
    base, refused = 2 * torch.randn(256, 10), torch.arange(256)[:, None] % 50 == 0
    numbers = top(base.softmax(1), shown).masked_fill(refused, refusal)
    assert calibrate([(base, Batch(None, numbers))])[1] > 0.9999


@pytest.mark.parametrize("width", [3, 8, 32, 64])
@pytest.mark.parametrize("ending", [torch.clone, torch.abs])
def test_an_embedding_of_any_width_is_read_at_unit_length(width, ending):
    assert likeness(torch.nn.functional.normalize, ending(torch.randn(256, width))) > 0.4


@pytest.mark.parametrize("level", [-3, 0])
def test_sigmoids_are_read_as_percentages(level):
    assert likeness(lambda z: 100 * z.sigmoid(), level + torch.randn(128, 10)) > 0.7


def test_a_form_is_not_chosen_for_the_one_row_that_it_leaves():
    """Of rare labels, rounded, only the first row has two that a softmax could compare."""
    base = torch.full((32, 10), -12.0)
    base[:, 0], base[0, 1] = torch.randn(32), 3
    batch = Batch(None, (base + 0.01 * torch.randn_like(base)).sigmoid().round(decimals=3))
    comparison, _, _ = calibrate([(base, batch)])
    assert len(comparison.compare(base, batch).closeness) == 32


def test_a_form_is_not_chosen_for_the_few_rows_that_it_fits_by_luck():
    """A tagger gives the labels whose chance is over a half, and seldom two of them."""
    wrong = 0
    for _ in range(40):
        base = torch.full((256, 10), -9.0)
        base[:, 0], base[:2, 1] = 0.5 + torch.rand(256), 0.5 + torch.rand(2)
        chances = (base + 0.1 * torch.randn_like(base)).sigmoid()
        batch = Batch(None, chances.where(chances > 0.5, torch.nan))
        wrong += len(calibrate([(base, batch)])[0].compare(base, batch).closeness) < 200
    assert wrong <= 4


def test_a_rare_second_class_does_not_hide_the_top_ones_confidence():
    base = torch.randn(256, 10)
    base[:, 0] += 8
    base[:2, 1] = base[:2, 0] - 1
    chances = (base + 0.01 * torch.randn_like(base)).softmax(1)
    batch = Batch(None, chances.where(chances > 0.2, torch.nan))
    comparison, fit, _ = calibrate([(base, batch)])
    assert len(comparison.compare(base, batch).closeness) == 256
    assert fit > 0.99


@pytest.mark.parametrize(
    "serve", [torch.clone, lambda z: 3 * z + 20, torch.sigmoid, lambda z: 100 * z.sigmoid()]
)
@pytest.mark.parametrize("level", [-4, 0, 4])
def test_a_single_output_is_read_at_any_level_and_no_other_model_fits_it(serve, level):
    base, unrelated = level + 0.5 * torch.randn(2, 128, 1)
    assert calibrate([(base, Batch(None, serve(unrelated)))])[1] < 0.3
    assert likeness(serve, base) > 0.7


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("classes", "temperature"), [(2, 1), (10, 1), (10, 1.5)])
def test_the_top_class_alone_is_read_with_its_number(form, classes, temperature):
    """Training leaves the logits of two classes nearly opposite, so that either fits alone."""
    base = 2 * torch.randn(256, classes)
    base -= 0.9 * base.mean(1, keepdim=True)
    assert likeness(lambda z: top(FORMS[form](z / temperature), 1), base) > 0.4 / classes**0.5
