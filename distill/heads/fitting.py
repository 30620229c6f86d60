"""Closed-form first weights. Starting from the best linear guess saves a short training a large part of its steps."""

import torch
from torch import Tensor

_RIDGE_ROWS = 30  # the prior weighs as much as this many rows


def root_mean_square(rows: Tensor) -> Tensor:
    """Of each column."""
    return rows.float().square().mean(0).sqrt().clamp(min=1e-6)


def size_of(rows: Tensor) -> float:
    """The root mean square of all values."""
    return max(float(rows.square().mean().sqrt()), 1e-6)


def regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The ridge regression of outputs on inputs, as a weight [outputs, inputs]."""
    covariance = (inputs.T @ inputs).double()
    ridge = _RIDGE_ROWS * (covariance.diagonal() / len(inputs) + 1e-8)
    return torch.linalg.solve(covariance + ridge.diag(), (inputs.T @ outputs).double()).T.float()


def bottleneck(inputs: Tensor, outputs: Tensor, rank: int) -> Tensor:
    """The `rank` projections of the inputs that say most about the outputs, each of unit size: [rank, inputs]."""
    weight = regression(inputs, outputs / root_mean_square(outputs))
    predicted = inputs @ weight.T
    directions = torch.linalg.eigh(predicted.T @ predicted).eigenvectors.flip(1)
    projection = directions[:, torch.arange(rank) % directions.shape[1]].T @ weight
    sizes = root_mean_square(inputs @ projection.T)
    return projection / sizes.clamp(min=float(sizes.max()) / 100)[:, None]
