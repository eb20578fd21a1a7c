"""Utilities that depend on no other fastowl package."""
