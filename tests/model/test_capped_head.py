"""The chunked head under a cap on the logits, against autograd on all logits."""

import pytest
import torch

from seetune.model.head import from_logits, predict


@pytest.mark.parametrize("with_means", [False, True])
@pytest.mark.parametrize("head_trains", [False, True])
def test_a_capped_head_has_the_plain_gradient(head_trains, with_means):
    torch.manual_seed(0)
    hidden, weight = torch.randn(11, 8, requires_grad=True), torch.randn(20, 8, requires_grad=head_trains)
    targets, upstream = torch.randint(20, (11,)), torch.randn(2, 11)

    def with_gradients(log_probs, means):
        loss = log_probs @ upstream[0] + (means @ upstream[1] if with_means else 0)
        return loss, *torch.autograd.grad(loss, [hidden, weight][: 1 + head_trains])

    plain = (2 * (hidden @ weight.T / 2).tanh()).log_softmax(-1)
    ours = predict(hidden, weight, targets, chunk_logits=60, with_means=with_means, cap=2.0)
    wanted = with_gradients(plain[range(11), targets], plain.mean(1))
    torch.testing.assert_close(with_gradients(ours.log_probs, ours.mean_log_probs), wanted)


@torch.no_grad()
def test_a_margin_is_how_much_likelier_the_likeliest_token_is():
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(11, 8), torch.randn(4, 8), torch.randint(4, (11,))
    logits = 2 * (hidden @ weight.T / 2).tanh()
    wanted = logits.softmax(1).amax(1) - logits.softmax(1)[range(11), targets]
    for ours in (predict(hidden, weight, targets, chunk_logits=12, cap=2.0), from_logits(logits, targets, False)):
        torch.testing.assert_close(ours.margins, wanted)
        assert ours.hits.tolist() == (wanted == 0).tolist()
