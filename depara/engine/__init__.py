"""Model execution: feature and attribution requests, their cache, executors and devices."""
