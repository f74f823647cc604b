"""Group testing guided by a sparse Bayesian model. docs/searching.md explains the method."""

from autotune.search.adaptive.search import AdaptiveSearch

__all__ = ["AdaptiveSearch"]
