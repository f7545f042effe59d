"""Detection and grouping of duplicate and near-duplicate images."""
