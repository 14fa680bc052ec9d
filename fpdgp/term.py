"""Proposition 1 of Papež and Quinn for any likelihood, as a term of a variational bound."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood
from gpytorch.models import ApproximateGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Distribution

from fpdgp import belief, targets
from fpdgp.adapters import asker
from fpdgp.inputs import Layout, complete, read_inputs
from fpdgp.portable import check_inputs
from fpdgp.sources import as_source, blame, by_name

NODES = 20  # Of Gauss-Hermite quadrature.
GAUSSIANS = (torch.distributions.Normal, torch.distributions.MultivariateNormal)


class FPDTerm(gpytorch.Module):
    """Σ_i E_q(f_i) E_source(y_i) log p(y_i | f_i) over the transfer inputs: the exponent of equation 10.

    Add it to the bound, divided by the number of data as GPyTorch's objectives are::

        loss = -(elbo(model(x), y) + term() / len(y))

    It moves only the variational distribution: hyperparameters would learn the source's spread as noise. Like
    ``method="original"``, it trusts the source, and more inputs give the source more weight.

    Args:
        model: the variational target.
        likelihood: its likelihood.
        source: a prediction of y, not of f, within the likelihood's support. For Bernoulli, probabilities will do.
        inputs: the transfer inputs.
    """

    inputs: Tensor
    values: Tensor
    weights: Tensor

    def __init__(self, model: ApproximateGP, likelihood: Likelihood, source: Any, *, inputs: Any) -> None:
        super().__init__()
        if not isinstance(model, ApproximateGP):
            raise TypeError(f"model must be a GPyTorch ApproximateGP; got {type(model).__name__}")
        x, layout = read_inputs(inputs, "inputs")
        x, like = check_inputs(complete(x, "inputs")), next(model.parameters())
        binary = isinstance(likelihood, BernoulliLikelihood)
        with torch.no_grad():
            rules = [_quadrature(name, each, x, layout, binary) for name, each in by_name(source).items()]
        if not rules:
            raise ValueError("FPDTerm needs a source")
        self.model, self.likelihood = model, likelihood
        self.register_buffer("inputs", x.to(like))
        self.register_buffer("values", torch.cat([values.to(like) for values, _ in rules]))
        self.register_buffer("weights", torch.cat([weights.to(like).expand_as(values) for values, weights in rules]))

    def forward(self) -> Tensor:
        """The term: a sum over the transfer inputs."""
        with _frozen(list(self.hyperparameters())):
            q = targets.variational_law(self.model, self.inputs)
            variances = DiagLinearOperator(q.variance.expand_as(self.values))
            marginals = MultivariateNormal(q.mean.expand_as(self.values), variances)
            return (self.weights * self.likelihood.expected_log_prob(self.values, marginals)).sum()


def _quadrature(name: str, source: Any, x: Tensor, layout: Layout, binary: bool) -> tuple[Tensor, Tensor]:
    """Values of y, ``nodes x points``, and weights that turn a sum over them into the source's expectation."""
    answer = source
    if not isinstance(source, belief.Source) and (ask := asker(source, layout)):
        with blame(name):
            answer = ask(x)
    mean, variance, _ = as_source(name, answer, layout, x).source.belief(x, x[:0])
    if binary:
        with blame(name):
            if isinstance(answer, GAUSSIANS) or ((mean < 0) | (mean > 1)).any():
                raise ValueError("expected probabilities. For a GP classifier, pass lambda x: likelihood(model(x))")
        return torch.stack([torch.zeros_like(mean), torch.ones_like(mean)]), torch.stack([1 - mean, mean])
    if isinstance(answer, Distribution) and not isinstance(answer, GAUSSIANS):
        if answer.has_enumerate_support:
            values = answer.enumerate_support()
            return values.reshape(-1, len(x)), answer.log_prob(values).exp().reshape(-1, len(x))
        answer = belief.draws(answer)
    if (members := belief.ensemble(answer, len(x))) is not None:
        return members, x.new_tensor(1 / len(members))
    nodes, weights = (x.new_tensor(part)[:, None] for part in np.polynomial.hermite_e.hermegauss(NODES))
    return mean + variance.sqrt() * nodes, weights / weights.sum()


@contextmanager
def _frozen(parameters: list[Tensor]) -> Iterator[None]:
    learnt = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in learnt:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in learnt:
            parameter.requires_grad_(True)
