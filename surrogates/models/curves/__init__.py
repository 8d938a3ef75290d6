"""A curve as one output: the estimator, and its predictive distribution."""

from surrogates.models.curves.estimator import Curves

__all__ = ["Curves"]
