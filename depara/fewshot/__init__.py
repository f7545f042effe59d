"""Gradient-free classifiers on frozen features, and the ``few-shot`` command."""
