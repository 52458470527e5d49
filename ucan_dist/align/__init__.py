"""Fitting and applying the maps: starts, the adversarial game, selection and verdicts."""
