"""Muon on whitened inputs for the matrices, and Adam for the rest.

Muon (Jordan et al., 2024) replaces a matrix's momentum by the nearest orthogonal matrix. A model's states are far from
isotropic, so here that is done in the basis where the layer's recent inputs are white. torch's own Muon has no such
hook, and always computes in bfloat16, which is very slow on processors that lack it.
"""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_DAMPING = 0.05
_VECTOR_RATE = 0.1
_DECAY = 0.02
_SAMPLED_ROWS = 512
_REFRESH_STEPS = 16
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Push the matrix's singular values to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / (matrix.float().norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class _Matrix(nn.Module):
    """The state of one linear layer."""

    momentum: Tensor
    covariance: Tensor
    whitening: Tensor

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("momentum", torch.zeros_like(layer.weight))
        self.register_buffer("covariance", layer.weight.new_zeros(layer.in_features, layer.in_features))
        self.register_buffer("whitening", torch.zeros_like(self.covariance, dtype=dtype))
        self._inputs: list[Tensor] = []
        layer.register_forward_pre_hook(self._watch)

    def _watch(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if torch.is_grad_enabled():
            self._inputs.append(inputs[0].detach())

    def update(self, weight: Tensor, step: int, rate: float) -> None:
        rows, self._inputs = torch.cat([part.to(self.whitening.dtype) for part in self._inputs]), []
        if step >= _REFRESH_STEPS:
            rows = rows[torch.arange(_SAMPLED_ROWS) * len(rows) // _SAMPLED_ROWS]
        self.covariance.lerp_((rows.T @ rows).float() / len(rows), max(1 / (step + 1), 1 / _REFRESH_STEPS))
        if step % _REFRESH_STEPS == 0 or step in (1, 2, 4, 8):
            self._refresh()
        assert weight.grad is not None
        self.momentum.lerp_(weight.grad, 1 - _MOMENTUM)
        direction = weight.grad.lerp(self.momentum, _MOMENTUM).to(self.whitening.dtype)
        change = orthogonalize(direction @ self.whitening.T) @ self.whitening
        weight.mul_(1 - rate * _DECAY).sub_(change, alpha=rate * max(1, weight.shape[0] / weight.shape[1]) ** 0.5)

    def _refresh(self) -> None:
        variances = self.covariance.diagonal()
        damping = _DAMPING * (variances + variances.median()) / 2 + 1e-12
        while True:
            factor, failed = torch.linalg.cholesky_ex(self.covariance + damping.diag())
            if not failed or not damping.isfinite().all():
                break
            damping *= 4  # rounding left the covariance slightly indefinite
        self.whitening.copy_(torch.linalg.solve_triangular(factor, torch.ones_like(variances).diag(), upper=False))


class _Vector(nn.Module):
    """Adam's state for one parameter. Steps are relative to its first size, since norm weights differ widely."""

    mean: Tensor
    square: Tensor
    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros_like(weight))
        self.register_buffer("square", torch.zeros_like(weight))
        self.register_buffer("scale", torch.where(weight == 0, 1, weight.detach().abs()))

    def update(self, weight: Tensor, step: int, rate: float) -> None:
        assert weight.grad is not None
        self.mean.lerp_(weight.grad, max(1 / (step + 1), 0.1))
        self.square.lerp_(weight.grad.square(), max(1 / (step + 1), 0.02))
        weight.sub_(self.scale * self.mean / (self.square.sqrt() + 1e-12), alpha=rate * _VECTOR_RATE)


class Optimizer(nn.Module):
    """A module, so that its `state_dict` is flat tensors that safetensors can store."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        layers = {id(layer.weight): layer for layer in model.modules() if isinstance(layer, nn.Linear)}
        self._weights = list(model.parameters())
        self._states = [
            _Matrix(layers[id(weight)], dtype) if id(weight) in layers else _Vector(weight) for weight in self._weights
        ]
        self.states = nn.ModuleList(self._states)

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        """Apply and clear the gradients. Steps count from 0."""
        nn.utils.clip_grad_norm_(self._weights, 1.0)
        for weight, state in zip(self._weights, self._states, strict=True):
            state.update(weight, step, rate)
            weight.grad = None
