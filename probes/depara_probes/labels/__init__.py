"""Read labels, groups and splits from directories and tables."""
