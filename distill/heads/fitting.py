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


def matching_codes(left: Tensor, right: Tensor, weights: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """For two views of the same rows, the `rank` projections of each that agree best (canonical correlation).

    Gives the projected rows, centred and of unit size. `weights` says how much each row counts.
    """
    views = [view - view.mean(0) for view in (left, right)]
    whitened = []
    for view in views:
        weighted = view * weights[:, None]
        covariance = (weighted.T @ weighted).double()
        factor = torch.linalg.cholesky(covariance + (1e-3 * covariance.diagonal() + 1e-6).diag())
        whitened.append(view @ torch.linalg.inv(factor).T.float())
    first, _, second = torch.linalg.svd((whitened[0] * weights[:, None] ** 2).T @ whitened[1])
    codes = whitened[0] @ first[:, :rank], whitened[1] @ second[:rank].T
    return codes[0] / size_of(codes[0]), codes[1] / size_of(codes[1])
