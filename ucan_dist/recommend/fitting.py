"""Fitting the blend: a conditional logit of which of a domain's popular rows each traveller went to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from ucan_dist.recommend.anchors import fit_rotations
from ucan_dist.recommend.blend import DEFAULT_TASTE, Blend
from ucan_dist.recommend.catalogue import FEWEST_CANDIDATES
from ucan_dist.recommend.trips import Trips
from ucan_dist.store.sampling import NO_WEIGHT

FEWEST_TRIPS = 50
FOLDS = 4
TRUST = 0.5
"""The share of taste's fitted weight that is used. The vectors were most likely trained on these very trips, which
makes taste look better on them than it will on new ones, and nothing in the table tells by how much. Half keeps three
quarters of the gain if the weight was right, and does no harm until it was four times too high."""
_PRIOR, _SPREAD = np.array([1, DEFAULT_TASTE]), np.array([1, 4])


class _Choices(NamedTuple):
    """Of the trips to one domain, among its heaviest rows."""

    domain: int
    priors: np.ndarray
    vectors: np.ndarray
    cosines: np.ndarray
    made: np.ndarray
    """(trips, rows). A trip with n visits counts for sqrt(n), since they are not independent."""


def fit_blend(trips: Trips, vectors: np.ndarray, domains: Sequence[str]) -> Blend | None:
    """`vectors` are the catalogue's, aligned. None if there are too few trips."""
    # A row with no weight yet, such as a new one, says nothing of what popularity is worth.
    weighed = trips.rows.candidate & (trips.rows.prior > NO_WEIGHT)
    trips = replace(trips, rows=trips.rows._replace(candidate=weighed))
    destinations = np.intersect1d(trips.destination, trips.rows.domain[weighed])
    if np.isin(trips.destination, destinations).sum() < FEWEST_TRIPS:
        return None

    def anchored(some: Trips) -> Blend:
        return Blend(rotations={domains[number]: one for number, one in fit_rotations(some, vectors).items()})

    tastes, folds = np.zeros((len(trips), vectors.shape[1]), np.float32), trips.user % FOLDS
    for fold in np.unique(folds):  # a trip's taste is turned by rotations that were fitted without it
        inside, blend = np.flatnonzero(folds == fold), anchored(trips.only(folds != fold))
        tastes[inside] = trips.only(inside).tastes(vectors, domains, blend)
        for domain in np.unique(trips.destination[inside]):
            going = inside[trips.destination[inside] == domain]
            tastes[going] = blend.arriving(tastes[going], domains[domain])
    choices = [_choices(trips, vectors, tastes, int(domain)) for domain in destinations]
    (_, taste), _ = _logit(choices, None)
    (popularity, taste), draws = _logit(choices, TRUST * taste)
    named = {domains[one.domain]: draw / popularity for one, draw in zip(choices, draws, strict=True)}
    return Blend(float(taste / popularity), anchored(trips).rotations, named)


def _choices(trips: Trips, vectors: np.ndarray, tastes: np.ndarray, domain: int) -> _Choices:
    rows, going = trips.rows.candidates(domain)[:FEWEST_CANDIDATES], np.flatnonzero(trips.destination == domain)
    made = trips.away[going][:, rows].toarray()
    going, made = going[made.any(1)], made[made.any(1)]
    cosines = tastes[going] @ vectors[rows].T
    priors = trips.rows.prior[rows]
    return _Choices(domain, priors - priors[0], vectors[rows], cosines, made / np.sqrt(made.sum(1, keepdims=True)))


def _logit(choices: Sequence[_Choices], taste: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest weights of popularity and of taste, unless that is given, and a draw for each destination."""

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights, draws = values[:2].astype(np.float32), values[2:].reshape(len(choices), -1).astype(np.float32)
        off = (values[:2] - _PRIOR) / _SPREAD
        total, slopes = (off @ off + values[2:] @ values[2:]) / 2, np.concatenate([off / _SPREAD, values[2:]])
        for one, draw, slope in zip(choices, draws, slopes[2:].reshape(draws.shape), strict=True):
            logs = log_softmax(weights[1] * one.cosines + (weights[0] * one.priors + one.vectors @ draw), axis=1)
            errors = np.exp(logs) * one.made.sum(1, keepdims=True) - one.made
            total -= (logs * one.made).sum(dtype=np.float64)
            slopes[:2] += errors.sum(0) @ one.priors, np.vdot(errors, one.cosines)
            slope += errors.sum(0) @ one.vectors
        return total, slopes

    start = np.concatenate([_PRIOR, np.zeros(len(choices) * choices[0].vectors.shape[1])])
    bounds = [(0.05, None), (0, 50) if taste is None else (taste, taste), *[(None, None)] * (len(start) - 2)]
    values = minimize(cost, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"ftol": 1e-7, "maxiter": 200}).x
    return values[:2], values[2:].reshape(len(choices), -1).astype(np.float32)
