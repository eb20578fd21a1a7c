"""Owl, the default learner."""

from fastowl.learners.owl.learner import Owl

__all__ = ["Owl"]
