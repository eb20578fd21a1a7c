"""FineFMPL, a few-shot class-incremental learner."""

from fastowl.learners.finefmpl.learner import FineFMPL

__all__ = ["FineFMPL"]
