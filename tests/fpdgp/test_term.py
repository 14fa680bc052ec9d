import gpytorch
import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from fpdgp import FPDTerm, FPDTransfer, SourceError

INPUTS = torch.linspace(0, 6, 7, dtype=torch.float64)[:, None]
MEAN = INPUTS[:, 0].sin()


def test_with_a_gaussian_likelihood_the_optimum_is_equation_18(models):
    x = INPUTS[1:5] + 0.5
    y, both = x[:, 0].cos(), torch.cat([x, INPUTS])
    exact, sparse = models.Exact(x, y), models.Variational(both)
    term = FPDTerm(sparse, exact.likelihood, (MEAN, 0.5), inputs=INPUTS)
    elbo = gpytorch.mlls.VariationalELBO(exact.likelihood, sparse, len(y))
    found = sparse.ascend(lambda: elbo(sparse(x), y) + term() / len(y), len(y))(both)
    expected = FPDTransfer(exact, MEAN, inputs=INPUTS, method="original")(both)
    assert_close((found.mean, found.covariance_matrix), (expected.mean, expected.covariance_matrix), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "source",
    [
        torch.distributions.Normal(MEAN, 0.7),
        torch.distributions.Gamma(MEAN + 2, 1.0),
        torch.distributions.Binomial(3, logits=MEAN),
    ],
)
def test_the_term_has_its_closed_form_for_any_source(models, source):
    model, likelihood = models.Variational(INPUTS), gpytorch.likelihoods.GaussianLikelihood().double()
    q, noise = model(INPUTS), likelihood.noise
    squares = (source.mean - q.mean).square() + source.variance + q.variance
    expected = -0.5 * (squares / noise + (2 * torch.pi * noise).log()).sum()
    sampled = isinstance(source, torch.distributions.Gamma)
    assert_close(FPDTerm(model, likelihood, source, inputs=INPUTS)(), expected, rtol=0.05 if sampled else 1e-6, atol=0)


def test_bernoulli_matches_numerical_integration_and_moves_only_q(models):
    model, likelihood, chances = models.Variational(INPUTS), gpytorch.likelihoods.BernoulliLikelihood(), MEAN.sigmoid()
    q, term = model(INPUTS), FPDTerm(model, likelihood, chances, inputs=INPUTS)()
    law = stats.norm(q.mean[0].item(), q.stddev[0].item())  # The same at every input before training.
    yes, no = law.expect(stats.norm.logcdf), law.expect(stats.norm.logsf)
    assert term.item() == pytest.approx((chances * yes + (1 - chances) * no).sum().item(), rel=2e-3)
    term.backward()
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.hyperparameters())
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.variational_parameters())


def test_a_classifier_with_two_labels_learns_the_rest_from_a_source(models):
    grid, likelihood = torch.linspace(0, 12, 40).double()[:, None], gpytorch.likelihoods.BernoulliLikelihood()
    model, x, y = models.Variational(grid[::2]), grid[[5, 15]], torch.tensor([1.0, 0.0]).double()
    term = FPDTerm(model, likelihood, lambda x: (4 * x.sin()).sigmoid(), inputs=grid)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 2)
    model.ascend(lambda: elbo(model(x), y) + term() / 2, 2, steps=10, rate=0.5)
    assert np.mean(((model(grid).mean > 0) == (grid[:, 0].sin() > 0)).numpy()) > 0.9


def test_a_source_outside_the_support_is_refused(models):
    with pytest.raises(SourceError, match="expected probabilities"):
        FPDTerm(models.Variational(INPUTS), gpytorch.likelihoods.BernoulliLikelihood(), MEAN, inputs=INPUTS)
