"""The smaller commands, each with its computation and its report."""
