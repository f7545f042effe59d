"""The model factory that the samples in tests/stored name as ``py:tests.material:small_net``."""

from tests.factories import make_network

small_net = make_network
