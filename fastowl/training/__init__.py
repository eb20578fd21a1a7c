"""The training loop that all learners share."""
