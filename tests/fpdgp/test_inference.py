import math

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from benchmarks import transfer_methods as methods
from benchmarks import transfer_robustness, transfer_soak
from fpdgp import gaussian, link, sampling
from fpdgp.hypotheses import Hypothesis


def test_the_evidence_and_its_gradient(rand):
    factor, residual = rand(3, 5, 5).requires_grad_(), rand(5).requires_grad_()
    covariance = factor @ factor.mT + torch.eye(5)
    found, expected = gaussian.log_evidence(covariance, residual), MultivariateNormal(residual, covariance)
    values = found, expected.log_prob(0 * residual)
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value.sum(), [factor, residual], retain_graph=True) for value in values))


@pytest.mark.parametrize("width", [1.0, 0.02])
def test_importance_sampling_matches_a_conjugate_posterior(rand, width):
    centre = 2 * rand(6)
    draws = sampling.sample(lambda z: torch.distributions.Normal(z, width).log_prob(centre).sum(1), 6, 0, centre)
    evidence = torch.distributions.Normal(0.0, math.hypot(1, width)).log_prob(centre).sum()
    assert draws.log_evidence == pytest.approx(evidence.item(), abs=0.2)
    assert_close(draws.weights @ draws.values, centre / (1 + width**2), rtol=0, atol=0.2 * width)


def test_the_designed_prior_matches_simulation_of_the_link(rand):
    mean, (source, own) = rand(4), (factor @ factor.T for factor in 0.5 * rand(2, 4, 4))
    tie = link.Link(mean.new_tensor([0.5, -1.0]), mean.new_tensor([0.3, 0.7]), mean.new_tensor([0.6]))
    view, normals = link.View(mean[None], source.diagonal()[None], 0 * mean[None]), torch.special.ndtri(rand(10**5, 10))
    coefficients, errors, rest = normals.split([2, 4, 4], 1)
    offset, gain = (tie.means + tie.variances.sqrt() * coefficients).chunk(2, 1)
    f = offset + gain * mean + errors @ torch.linalg.cholesky(0.6 * source).T + rest @ torch.linalg.cholesky(own).T
    covariance = link.link_covariance(tie, own, view, view, source[None], (own.diagonal(),) * 2)
    assert_close((link.link_mean(tie, view), covariance), (f.mean(0), f.T.cov()), rtol=0, atol=0.02)
    assert_close(link.link_variance(tie, own.diagonal(), view), covariance.diagonal())


def test_the_priors_of_the_hypotheses_sum_to_one():
    sets = [tuple(source for source in range(3) if bits >> source & 1) for bits in range(8)]
    hypotheses = [*map(Hypothesis, sets), *(Hypothesis((source,), same=True) for source in range(3))]
    assert sum(math.exp(hypothesis.log_prior(3)) for hypothesis in hypotheses) == pytest.approx(1)


def test_the_baselines_reduce_to_gpytorch():
    generator, grid = torch.Generator().manual_seed(0), methods.GRID
    source, target = (methods.observe(methods.paper_target, size, 0.1, generator) for size in (90, 9))
    pooled = methods.Task(torch.cat([source.x, target.x]), torch.cat([source.y, target.y]), 0.1)
    for found, task in [
        (methods.alone(target, grid), target),
        (methods.lmc(source, target, grid, 0), target),
        (methods.lmc(source, target, grid, 1), pooled),
    ]:
        expected = methods.FixedGP(task)(grid)
        assert_close(found, (expected.mean, expected.covariance_matrix))
    # The target is the source, so the residual vanishes.
    assert_close(methods.shgp(source, target, grid)[0], expected.mean, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("function", "noise", "of_none", "of_original"),
    [("related", 0.01, 0.3, 1), ("related", 100, 1.1, 1), ("unrelated", 0.01, 1.1, 0.65), ("negated", 0.01, 0.5, 0.65)],
)
def test_robust_transfer_on_the_papers_example(function, noise, of_none, of_original):
    posed, generator, rows = transfer_robustness.problem(1), torch.Generator().manual_seed(0), []
    seen = (lambda x: -posed.related(x)) if function == "negated" else getattr(posed, function)
    for _ in range(3):
        source = methods.FixedGP(methods.observe(seen, 128, noise, generator))
        target, grid = methods.observe(posed.target, 32, 1.0, generator), posed.queries
        answers = [methods.alone(target, grid), *(methods.fpd(source, target, grid, m) for m in ("original", "robust"))]
        rows.append([list(methods.score(answer, posed.target(grid)).values()) for answer in answers])
    (none, _), (original, _), (robust, coverage) = torch.tensor(rows).mean(0)
    assert robust < min(of_none * none, of_original * original)
    assert coverage > 0.9


def test_a_soak_trial_borrows_from_its_source():
    row = transfer_soak.trial(0)
    assert row["error_with"] < 1.1 * row["error_without"]
