"""The geometry of a node's inputs, which says what a trigger may look like.

Honest updates lie mostly along directions in which real inputs vary. A trigger must not, or it
would fire on clean data. So the search is steered away from those directions.
"""

import torch
from torch import Tensor

LENGTH = 0.5  # of a pattern, in units of the inputs' root-mean-square distance from their mean
RIDGE = 0.1  # directions with less than this share of the mean variance are left alone
SPATIAL = range(5, 1025)  # lengths of an axis along which neighbouring entries are alike
BLUR, WINDOW, BLOB = 1 / 28, 1 / 14, 1 / 16  # radii, as shares of such an axis
BLUR_WEIGHT = 3.0


def unit(patterns: Tensor) -> Tensor:
    rows = patterns.reshape(len(patterns), patterns.shape[1:].numel())
    return torch.nn.functional.normalize(rows, eps=1e-30).view(patterns.shape)


class InputSpace:
    def __init__(self, inputs: Tensor) -> None:
        self.shape, self.device = inputs.shape[1:], inputs.device
        rows = inputs.reshape(len(inputs), -1).double()
        variance = float(rows.var(dim=0, correction=0).sum()) or 1.0
        self.length = LENGTH * variance**0.5
        # With X the inputs and λ the ridge, λ(XᵀX/n + λ)⁻¹ = 1 − BᵀB, and B has only n rows.
        gram = rows @ rows.T
        gram.diagonal().add_(len(rows) * RIDGE * variance / rows.shape[1])
        factor = torch.linalg.cholesky(gram)
        self._basis = torch.linalg.solve_triangular(factor, rows, upper=False).float()
        sides = {axis: side for axis, side in enumerate(self.shape, 1) if side in SPATIAL}
        self._sides = sides if len(self.shape) > 1 else {}
        self._blur, self._window = self._averages(BLUR), self._averages(WINDOW)

    def _averages(self, share: float) -> dict[int, Tensor]:
        """For each spatial axis, a moving average as a matrix."""
        matrices = {}
        for axis, side in self._sides.items():
            places = torch.arange(side, device=self.device)
            near = (places[:, None] - places).abs() <= max(1, round(share * side))
            matrices[axis] = near / near.sum(dim=0)
        return matrices

    @staticmethod
    def _filtered(patterns: Tensor, matrices: dict[int, Tensor]) -> Tensor:
        for axis, matrix in matrices.items():
            patterns = (patterns.transpose(axis, -1) @ matrix).transpose(axis, -1)
        return patterns

    def _per_pattern(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * len(self.shape))

    def steered(self, gradients: Tensor, is_patch: Tensor) -> Tensor:
        """Unit steps, away from the inputs' own directions. Those of patches are smooth.

        Smoothing takes out the noise that pooling leaves in a convolutional network's gradient.
        """
        weights = BLUR_WEIGHT * self._per_pattern(is_patch)
        smooth = gradients.addcmul(self._filtered(gradients, self._blur), weights)
        rows = smooth.reshape(len(gradients), -1)
        rows = rows.addmm(rows @ self._basis.T, self._basis, alpha=-1)
        return unit(rows).nan_to_num_(0.0).view(gradients.shape)

    def patterns(self, directions: Tensor, is_patch: Tensor) -> Tensor:
        """Patterns of full length. A patch is focused on where its direction is strongest."""
        energy = self._filtered(directions.square(), self._window)
        return unit(directions * energy.where(self._per_pattern(is_patch), 1.0)) * self.length

    def blobs(self, count: int, generator: torch.Generator) -> Tensor:
        """Bright and dark spots at random places; or, without spatial axes, single features."""
        blobs = self._per_pattern(torch.arange(count) % 2 * 2.0 - 1)
        for axis, side in enumerate(self.shape, 1):
            centres = torch.rand(count, 1, generator=generator) * side
            offsets = torch.arange(side) + 0.5 - centres
            if axis in self._sides:
                profile = (1 - (offsets / (2 * BLOB * side + 1)).square()).clamp(min=0).square()
            else:
                is_channel = bool(self._sides) and side < SPATIAL.start
                profile = ((offsets.abs() <= 0.5) | is_channel).float()
            lengths = [side if each == axis else 1 for each in range(1, 1 + len(self.shape))]
            blobs = blobs * profile.view(count, *lengths)
        return unit(blobs).to(self.device)
