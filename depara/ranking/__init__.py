"""The ``rank-models`` and ``select-layer`` commands."""
