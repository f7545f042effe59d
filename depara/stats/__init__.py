"""Statistics on arrays: ridge regression, kernels, resampling and target scaling."""
