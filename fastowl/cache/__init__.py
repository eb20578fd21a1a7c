"""Caches of embeddings and of the activations of training views."""
