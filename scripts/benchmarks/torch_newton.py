"""Batched Newton for logistic regression in PyTorch, as an expert would write it for a GPU.

It takes a fixed number of steps, so it never waits for the host, and it proves nothing.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.method import Peer


def device_like(platform: str) -> str | None:
    """Name PyTorch's device for JAX's platform, if it has one."""
    return {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(platform)


def _step(theta: Tensor, gradient: Tensor, lam: Tensor, gram: Callable[[], Tensor]) -> Tensor:
    torch.set_float32_matmul_precision("high")  # The Hessian's last digits do not move the answer.
    hessian = gram()
    torch.set_float32_matmul_precision("highest")
    hessian.diagonal(dim1=1, dim2=2).add_(lam)
    lower, _ = torch.linalg.cholesky_ex(hessian)
    half = torch.linalg.solve_triangular(lower, (gradient + lam * theta)[..., None], upper=False)
    return theta - torch.linalg.solve_triangular(lower.mT, half, upper=True)[..., 0]


def batch(X: np.ndarray, y: np.ndarray, lam: float, device: str) -> Iterator[Peer]:
    """Many designs, X of shape (B, n, d). The peer's tolerance is its number of steps."""
    X, y, lam = (torch.as_tensor(np.float32(a), device=device) for a in (X, y, lam))

    def newton(theta: Tensor) -> Tensor:
        wrong = torch.sigmoid(-y * (X @ theta[..., None])[..., 0])
        gradient = -((y * wrong)[:, None] @ X)[:, 0] / y.shape[1]
        curvature = wrong * (1 - wrong) / y.shape[1]
        return _step(theta, gradient, lam, lambda: (X * curvature[..., None]).mT @ X)

    def solve(steps: int) -> np.ndarray:
        theta = X.new_zeros(len(X), X.shape[2])
        for _ in range(steps):
            theta = newton(theta)
        return theta.cpu().numpy()

    yield Peer("PyTorch batched Newton", solve, range(1, 13), threads=(None,))


def sweep(X: np.ndarray, y: np.ndarray, lams: np.ndarray, device: str) -> Iterator[Peer]:
    """One design and falling penalties. A few anchors start from zero, and the rest between them.

    The peer's tolerance is the number of steps that every member then takes.
    """
    X, y, lams = (torch.as_tensor(np.float32(a), device=device) for a in (X, y, lams[:, None]))
    (n, d), count = X.shape, len(lams)
    rows, columns = torch.triu_indices(d, d, device=device)
    place = rows.new_empty(d, d)
    place[rows, columns] = place[columns, rows] = torch.arange(len(rows), device=device)

    def solve(anchors: int, steps: int) -> np.ndarray:
        outer = X.T[rows] * X.T[columns]  # One product with this gives every member's Hessian.

        def newton(theta: Tensor, lam: Tensor) -> Tensor:
            wrong = torch.sigmoid(-y * (theta @ X.T))
            gradient, curvature = -(y * wrong) @ X / n, wrong * (1 - wrong) / n
            return _step(theta, gradient, lam, lambda: (curvature @ outer.T)[:, place])

        theta, few = X.new_zeros(anchors, d), _resampled(lams.log(), anchors).exp()
        for _ in range(6):
            theta = newton(theta, few)
        theta = _resampled(theta, count)
        for _ in range(steps):
            theta = newton(theta, lams)
        return theta.cpu().numpy()

    for anchors in 16, 32:
        name = f"PyTorch batched Newton from {anchors} anchors"
        yield Peer(name, functools.partial(solve, anchors), range(4), threads=(None,))


def _resampled(rows: Tensor, count: int) -> Tensor:
    """Interpolate linearly to `count` rows, from the first to the last."""
    interpolate = torch.nn.functional.interpolate
    return interpolate(rows.T[None], count, mode="linear", align_corners=True)[0].T
