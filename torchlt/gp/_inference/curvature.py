"""The Laplace approximation's algebra, for a prior K and the likelihood's curvature W. K is never inverted.

Latent values have shape (..., n, outputs): one output for two classes, else one for each class.
Both forms apply R = (K + W⁻¹)⁻¹, through matrices I + D½ K D½ whose eigenvalues are at least 1.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchlt import linalg
from torchlt.gp._inference.conditioned import gram
from torchlt.gp._inference.dense import new_matrix, whiten_shared
from torchlt.gp._kernels.covariance import RowBlocks


class Curvature(ABC):
    log_determinant: Tensor
    """Of I + K W; NaN if K is too far from positive definite."""

    @abstractmethod
    def times(self, values: Tensor) -> Tensor:
        """R values."""

    @abstractmethod
    def lost(self, cross: Tensor, full: bool) -> Tensor:
        """crossᵀ R cross: for one output as `Conditioned.lost`, and for several as their covariance at each point
        (..., m, outputs, outputs) or, if ``full``, over all points."""

    @abstractmethod
    def dismantle(self, third: Tensor | None) -> tuple[Tensor, RowBlocks]:
        """Half the slope of `log_determinant` in f, and R summed over outputs. Only `times` works afterwards."""


def point_by_point(covariances: Tensor) -> Tensor:
    """Independent outputs' covariances (..., m, m, outputs) as one matrix, with each point's outputs adjacent."""
    return torch.diag_embed(covariances).transpose(-3, -2).flatten(-4, -3).flatten(-2)


def _factor_scaled_(out: Tensor, prior: Tensor, root: Tensor) -> Tensor:
    """Factor I + root K root into ``out``, and give its log determinant."""
    for rows in linalg.row_blocks(root.shape[-1], root.device):
        block = torch.mul(prior[..., rows, : rows.stop], root[..., rows, None], out=out[..., rows, : rows.stop])
        block.mul_(root[..., None, : rows.stop])
    out.diagonal(dim1=-2, dim2=-1).add_(1)
    failed = linalg.factor_(out)
    return linalg.log_determinant(out).masked_fill(failed, torch.nan)


class Diagonal(Curvature):
    """W = diag(``weights``)."""

    def __init__(self, prior: Tensor, weights: Tensor) -> None:
        self.root, self.inverted = weights.sqrt(), False
        self.lower = new_matrix(weights.shape[:-2], weights.shape[-2], weights, copies=2)
        self.log_determinant = _factor_scaled_(self.lower, prior, self.root[..., 0])

    def times(self, values: Tensor) -> Tensor:
        if self.inverted:
            return self.root * linalg.solve_with_inverse(self.lower, self.root * values)
        return self.root * linalg.solve(self.lower, self.root * values)

    def lost(self, cross: Tensor, full: bool) -> Tensor:
        return gram(whiten_shared(self.lower, self.root * cross), full).unsqueeze(-3 if full else -2)

    def dismantle(self, third: Tensor | None) -> tuple[Tensor, RowBlocks]:
        inverse, root, self.inverted = linalg.invert_factor_(self.lower), self.root, True
        # The posterior variance is (1 − B⁻¹ᵢᵢ) / Wᵢ, and W′/W stays bounded where W vanishes.
        slope = (1 - linalg.inverse_diagonal(inverse))[..., None] * third / root.square().clamp(min=1e-300) / 2  # type: ignore[operator]
        blocks = linalg.inverse_rows(inverse)
        return slope, (
            (rows, block.mul_(root[..., rows, :]).mul_(root[..., : rows.stop, :].mT)) for rows, block in blocks
        )


class Softmax(Curvature):
    """Wᵢ = diag(πᵢ) − πᵢπᵢᵀ. With E_c = (K + diag(π_c)⁻¹)⁻¹ and M = Σ E_c, block (c, d) of R is δ E_c − E_c M⁻¹ E_d."""

    def __init__(self, prior: Tensor, chances: Tensor) -> None:
        *batch, n, classes = chances.shape
        self.chances, self.roots = chances, chances.sqrt().movedim(-1, 0)[..., None]
        # Products with E_c go through its factor: the explicit matrix loses them when the variance is large.
        self.parts, self.factors = new_matrix(torch.Size([2, classes, *batch]), n, chances, copies=1 + 2 / classes)
        self.log_determinant = chances.new_zeros(batch)
        for part, factor, root in zip(self.parts, self.factors, self.roots, strict=True):
            self.log_determinant += _factor_scaled_(factor, prior, root[..., 0])
            linalg.invert_(part.copy_(factor)).mul_(root).mul_(root.mT)
        self.lower = self.parts.sum(0)
        failed = linalg.factor_(self.lower)
        self.log_determinant += linalg.log_determinant(self.lower).masked_fill(failed, torch.nan)

    def times(self, values: Tensor) -> Tensor:
        own = self._by_class(values.movedim(-1, 0)[..., None])
        return (own - self._by_class(linalg.solve(self.lower, own.sum(0))))[..., 0].movedim(0, -1)

    def _by_class(self, right: Tensor) -> Tensor:
        return self.roots * linalg.solve(self.factors, self.roots * right)

    def lost(self, cross: Tensor, full: bool) -> Tensor:
        pulled = [
            root * linalg.solve(factor, root * cross) for factor, root in zip(self.factors, self.roots, strict=True)
        ]
        shared = torch.stack([linalg.whiten(self.lower, part) for part in pulled], -1)
        own = torch.stack([cross.mT @ part if full else (cross * part).sum(-2) for part in pulled], -1)
        if not full:
            return torch.diag_embed(own) - torch.einsum("...nmc,...nmd->...mcd", shared, shared)
        return point_by_point(own) - gram(shared.flatten(-2), full=True)

    def dismantle(self, third: Tensor | None) -> tuple[Tensor, RowBlocks]:
        total, diagonals = self.parts.sum(0), []
        blocks = linalg.row_blocks(total.shape[-1], total.device)
        for part in self.parts:
            white = linalg.whiten(self.lower, part.mT)
            diagonals.append(part.diagonal(dim1=-2, dim2=-1) - torch.linalg.vecdot(white, white, dim=-2))
            for rows in blocks:
                linalg.subtract_product_(total[..., rows, : rows.stop], white[..., rows].mT, white[..., : rows.stop])
        # W Σ W = W − R gives all that tr(Σ ∂W) needs from the posterior covariance Σ.
        spread = 1 - self.chances - torch.stack(diagonals, -1) / self.chances
        slope = (spread - self.chances * spread.sum(-1, keepdim=True)) / 2
        return slope, ((rows, total[..., rows, : rows.stop]) for rows in blocks)
