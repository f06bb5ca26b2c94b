"""The chunked divergence from a teacher, against TRL's values and against autograd on the full logits."""

import json
from types import SimpleNamespace

import pytest
import torch
from measuring import peak_of
from teaching import divergence
from torch.autograd.profiler import profile

from seetune.core.batch import Drawing, Teaching
from seetune.model.divergence import predict_taught
from seetune.model.head import predict


def batch_of(targets, teaching, drawing=None):
    return SimpleNamespace(targets=targets, teaching=teaching, drawing=drawing)


@pytest.mark.parametrize("own_head", [False, True])
def test_the_loss_and_its_gradient_are_trls(reference_folder, own_head):
    expected = json.loads((reference_folder.parent / "sketches/expected.json").read_text())
    cases = [case for case in expected["cases"] if case["function"] == "distillation_loss"]
    assert len(cases) == 5
    for case in cases:
        given = {name: torch.tensor(expected["inputs"][key]) for name, key in case["inputs"].items()}
        logits, kept, options = given["logits"].requires_grad_(), given["mask"].bool(), case["options"]
        size = logits.shape[-1]
        teaching = Teaching(
            given["teacher_logits"][kept], torch.Tensor.float, size, options["beta"], options.get("temperature", 1)
        )
        batch = batch_of(torch.zeros(int(kept.sum()), dtype=torch.long), teaching)
        loss = predict_taught(logits[kept], None if own_head else torch.eye(size), batch, 8 * size).divergences.mean()
        loss.backward()
        assert loss.item() == pytest.approx(case["value"], abs=1e-6)
        torch.testing.assert_close(logits.grad, torch.tensor(case["gradient"]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("head", ["frozen", "trains", "applied"])
@pytest.mark.parametrize(("tokens", "teacher_rows", "cap"), [(0, 50, None), (23, 57, None), (23, 44, 2.0)])
def test_values_and_gradients_are_those_of_full_logits(beta, head, tokens, teacher_rows, cap):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(50, 8, requires_grad=head == "trains")
    states, teachers_head = torch.randn(tokens, 12), torch.randn(teacher_rows, 12)
    targets, upstreams = torch.randint(3, 44, (tokens,)), tuple(torch.randn(2, tokens))
    teaching = Teaching(states, lambda some: some @ teachers_head.T, min(teacher_rows, 50), beta, 1.5)
    batch = batch_of(targets, teaching, Drawing(0.7, torch.tensor([0, 2])))
    logits = hidden @ weight.T
    logits = logits if cap is None else cap * (logits / cap).tanh()
    log_probs = (logits[:, 3:] / 0.7).log_softmax(-1)[range(tokens), targets - 3]
    log_probs = log_probs - (logits[:, 1] / 0.7 - (logits[:, 3:] / 0.7).logsumexp(-1)).exp().log1p()
    wanted = divergence(logits, states @ teachers_head.T, beta, 1.5), log_probs

    def run():
        given = (logits, None, batch, 1000) if head == "applied" else (hidden, weight, batch, 1000, cap)
        prediction = predict_taught(*given)
        return prediction.divergences, prediction.log_probs

    inputs, got = [hidden, weight] if head == "trains" else [hidden], run()
    torch.testing.assert_close(got, wanted)
    for used in (slice(0, 1), slice(1, 2), slice(0, 2)):
        gradients = (
            torch.autograd.grad(one[used], inputs, upstreams[used], retain_graph=True) for one in (got, wanted)
        )
        torch.testing.assert_close(*gradients, atol=3e-5, rtol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(run(), wanted)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_models_that_are_sure_of_different_tokens_give_finite_values(beta):
    logits = torch.tensor([[500.0, -500, 0]], requires_grad=True)
    teaching = Teaching(-logits.detach(), torch.Tensor.float, 3, beta, 0.5)
    value = predict_taught(logits, None, batch_of(torch.tensor([0]), teaching), 100).divergences.sum()
    assert value.item() == pytest.approx(0.693147 if beta == 0.5 else 2000)
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("head_trains", [False, True])
def test_it_needs_no_more_memory_than_the_plain_head(beta, head_trains):
    """The planner counts only that."""
    hidden, weight = torch.randn(256, 4, requires_grad=True), torch.randn(4000, 4, requires_grad=head_trains)
    targets, teachers_head, chunk = torch.zeros(256, dtype=torch.long), torch.randn(4100, 4), 64 * 4000
    teaching = Teaching(torch.randn(256, 4), lambda some: some @ teachers_head.T, 3990, beta, 2)

    def peak(loss):
        hidden.grad = weight.grad = None
        with profile(profile_memory=True) as profiled:
            loss().sum().backward()
        return peak_of(profiled)

    def taught():
        prediction = predict_taught(hidden, weight, batch_of(targets, teaching), chunk)
        return prediction.divergences - prediction.log_probs

    assert chunk < peak(taught) <= peak(lambda: predict(hidden, weight, targets, chunk).log_probs)
