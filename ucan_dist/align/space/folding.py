"""Composing a domain's map with a linear map on either side, into a `DomainMap` that costs no more to apply."""

from dataclasses import replace

from torch import Tensor

from ucan_dist.align.model import DomainMap
from ucan_dist.numerics.low_rank import Matrix, compact


def after_affine(domain_map: DomainMap, matrix: Matrix, shift: Tensor) -> DomainMap:
    """Return the map that applies `domain_map` to `rows @ matrix + shift`. The matrix is (new width, old width)."""
    domain_map = domain_map.to(shift.device)
    if clusters := domain_map.clusters:
        clusters = replace(clusters, gate=matrix @ clusters.gate, gate_bias=shift @ clusters.gate + clusters.gate_bias)
    bias = shift @ domain_map.matrix + domain_map.bias
    return replace(domain_map, matrix=compact(matrix @ domain_map.matrix), bias=bias, clusters=clusters)


def rotated(domain_map: DomainMap, rotation: Matrix) -> DomainMap:
    """Return the map whose aligned rows are those of `domain_map` times the orthonormal `rotation` (d, new width).

    The result is exact unless the new width is smaller. The generator then no longer sees the dropped directions.
    """
    layers = list(domain_map.layers)
    if layers:
        # The generator's rows have length sqrt(width), so a change of width changes their scale.
        scale = (rotation.shape[1] / rotation.shape[0]) ** 0.5
        layers[0] = rotation.mT @ layers[0] / scale
        layers[-2:] = (layer @ rotation * scale for layer in layers[-2:])
    if clusters := domain_map.clusters:
        clusters = replace(clusters, shifts=clusters.shifts @ rotation)
    matrix, bias = compact(domain_map.matrix @ rotation), domain_map.bias @ rotation
    return replace(domain_map, matrix=matrix, bias=bias, layers=tuple(layers), clusters=clusters)
