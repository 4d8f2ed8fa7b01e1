"""The student's parameters, and the dense weights that they stand for.

Tensors of one form are stacked, so that a step launches a few large kernels and not some for each layer. Every
parameter is in units in which one learning rate suits all.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import _native

# A stack has at most so many levels, or one tensor. That bounds the temporary memory of its arithmetic.
MAX_STACK_LEVELS = 1 << 26
# A binary or ternary level is the one nearest to its latent, and the latents of neighbouring levels lie so far apart.
LATENT_GAP = 0.5
# Latents start within this of their levels. If all started alike, they would flip all at once.
LATENT_SPREAD = 0.2
# A norm's weight changes in units of its RMS, but a zero-centred one may start at 0.
MIN_NORM_UNIT = 0.02

Terms = list[list[_native.Plane]]


def _stack(arrays: Iterable[bytearray], *shape: int) -> Tensor:
    return torch.stack([torch.frombuffer(array, dtype=torch.float32).view(shape) for array in arrays])


class Factors(nn.Module):
    """Scales or column factors. The parameter is the logarithm of their change, so small and large ones learn alike."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.register_buffer("start", start, persistent=False)
        self.log_change = nn.Parameter(torch.zeros_like(start))

    def forward(self) -> Tensor:
        return self.start * self.log_change.exp()


class FixedLevels(nn.Module):
    def __init__(self, levels: Tensor) -> None:
        super().__init__()
        narrow = levels.bfloat16()
        self.register_buffer("levels", narrow if torch.equal(narrow.float(), levels) else levels, persistent=False)

    def forward(self) -> Tensor:
        return self.levels


class RealLevels(nn.Module):
    """The weights of norms."""

    def __init__(self, levels: Tensor) -> None:
        super().__init__()
        rms = levels.square().mean(-1, keepdim=True).sqrt()
        self.register_buffer("start", levels, persistent=False)
        self.register_buffer("unit", rms.clamp(min=MIN_NORM_UNIT), persistent=False)
        self.change = nn.Parameter(torch.zeros_like(levels))

    def forward(self) -> Tensor:
        return self.start + self.unit * self.change


class LatentLevels(nn.Module):
    """Binary or ternary levels. Their gradient goes straight through the rounding, to latents from -1 to 1."""

    def __init__(self, levels: Tensor, *, is_ternary: bool) -> None:
        super().__init__()
        self.is_ternary = is_ternary
        centres = levels * (LATENT_GAP if is_ternary else LATENT_GAP / 2)
        self.latent = nn.Parameter(centres + torch.empty_like(levels).uniform_(-LATENT_SPREAD, LATENT_SPREAD))

    def forward(self) -> Tensor:
        latent = self.latent.detach()
        levels = (latent / LATENT_GAP).round_().clamp_(-1, 1) if self.is_ternary else torch.where(latent > 0, 1.0, -1.0)
        return levels + (self.latent - latent)


class PlaneStack(nn.Module):
    """The same plane of several tensors: `[tensors, rows, cols]`."""

    def __init__(self, planes: Sequence[_native.Plane]) -> None:
        super().__init__()
        first = planes[0]
        levels = _stack((plane.levels for plane in planes), first.rows, first.cols)
        if first.alphabet == "Fixed":
            self.levels: nn.Module = FixedLevels(levels)
        elif first.alphabet == "Real":
            self.levels = RealLevels(levels)
        else:
            self.levels = LatentLevels(levels, is_ternary=first.alphabet == "Ternary")
        self.scales = None
        if first.scales:
            self.scales = Factors(_stack((plane.scales for plane in planes), first.rows, -1))
        self.col_factors = None
        if first.col_factors:
            self.col_factors = Factors(_stack((plane.col_factors for plane in planes), 1, first.cols))

        size = first.rows * first.cols
        places = [number * size + index for number, plane in enumerate(planes) for index, _ in plane.outliers]
        outliers = [value for plane in planes for _, value in plane.outliers]
        self.register_buffer("outlier_places", torch.tensor(places, dtype=torch.long), persistent=False)
        self.register_buffer("outliers", torch.tensor(outliers), persistent=False)

    def forward(self) -> Tensor:
        weights = self.levels()
        if self.scales:
            scales = self.scales()
            blocks = weights.unflatten(-1, (scales.shape[-1], -1))
            weights = (blocks * scales.unsqueeze(-1)).flatten(-2)
        if self.col_factors:
            weights = weights * self.col_factors()
        if len(self.outliers):
            weights = weights.flatten().index_put((self.outlier_places,), self.outliers).view_as(weights)
        return weights

    def trained_values(self) -> list[list[NDArray[numpy.float32]]]:
        """For each tensor its levels, scales and column factors. Those that are not trained are empty."""
        count = len(self.levels())
        trained_levels = None if isinstance(self.levels, FixedLevels) else self.levels
        parts = [
            part().flatten(1).cpu().numpy() if part else numpy.empty((count, 0), numpy.float32)
            for part in [trained_levels, self.scales, self.col_factors]
        ]
        return [[part[index] for part in parts] for index in range(count)]


class TensorStack(nn.Module):
    """Tensors of one form. Each is a sum of terms, and a term is a product of planes."""

    def __init__(self, tensors: dict[str, Terms]) -> None:
        super().__init__()
        self.names = list(tensors)
        self.is_vector = tensors[self.names[0]][0][0].alphabet == "Real"
        self.terms = nn.ModuleList()
        for same_terms in zip(*tensors.values(), strict=True):
            self.terms.append(nn.ModuleList(PlaneStack(planes) for planes in zip(*same_terms, strict=True)))

    def forward(self, matrix_dtype: torch.dtype) -> dict[str, Tensor]:
        dtype = torch.float32 if self.is_vector else matrix_dtype
        products = [functools.reduce(torch.matmul, [plane().to(dtype) for plane in term]) for term in self.terms]
        weights = functools.reduce(torch.add, products)
        return dict(zip(self.names, (weights.squeeze(1) if self.is_vector else weights).unbind(), strict=True))


def _form(terms: Terms) -> Hashable:
    """What tensors must have in common to be stacked."""
    return tuple(
        (number, plane.rows, plane.cols, plane.alphabet, len(plane.scales), len(plane.col_factors))
        for number, term in enumerate(terms)
        for plane in term
    )


class Student(nn.Module):
    """Calling it gives the dense weights, by their names in the file."""

    def __init__(self, files: _native.Distillation, names: Iterable[str], matrix_dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix_dtype = matrix_dtype
        self.stacks = nn.ModuleList()
        unstacked: dict[Hashable, dict[str, Terms]] = {}
        for name in names:
            terms = files.terms(name)
            form = _form(terms)
            tensors = unstacked.setdefault(form, {})
            tensors[name] = terms
            levels_each = sum(plane.rows * plane.cols for term in terms for plane in term)
            if (len(tensors) + 1) * levels_each > MAX_STACK_LEVELS:
                self.stacks.append(TensorStack(unstacked.pop(form)))
        self.stacks.extend(TensorStack(tensors) for tensors in unstacked.values())

    def forward(self) -> dict[str, Tensor]:
        return {name: weights for stack in self.stacks for name, weights in stack(self.matrix_dtype).items()}

    @torch.no_grad()
    def clip_latents(self) -> None:
        """Keeps each latent near enough to flip again."""
        for module in self.modules():
            if isinstance(module, LatentLevels):
                module.latent.clamp_(-1, 1)

    @torch.no_grad()
    def store_in(self, files: _native.Distillation) -> None:
        for stack in self.stacks:
            values = [plane.trained_values() for term in stack.terms for plane in term]
            for name, *planes in zip(stack.names, *values, strict=True):
                files.set_planes(name, planes)
