"""The learners: a base class, a registry, and one package per method."""
