"""Background loading of the next model."""

import threading
from contextlib import closing

import pytest

import depara
from depara.engine.executors import ModelPrefetcher

FIRST, SECOND = (depara.model_spec(name) for name in ("resnet18", "resnet50"))


@pytest.fixture
def loads():
    """Each load's spec, and whether it ran in the main thread."""
    return []


@pytest.fixture
def prefetcher(loads):
    def load_model(spec):
        loads.append((spec, threading.current_thread() is threading.main_thread()))
        return spec.model

    with closing(ModelPrefetcher(load_model)) as prefetcher:
        yield prefetcher


def test_a_scheduled_model_loads_once_in_the_background(prefetcher, loads):
    prefetcher.schedule(FIRST, is_required=True)
    prefetcher.schedule(FIRST, is_required=True)
    assert (prefetcher.get_model(FIRST), prefetcher.get_model(SECOND)) == ("resnet18", "resnet50")
    assert loads == [(FIRST, False), (SECOND, True)]


def test_a_cached_model_loads_only_after_a_cache_miss(prefetcher, loads):
    prefetcher.schedule(FIRST, is_required=False)
    prefetcher.schedule(SECOND, is_required=False)
    prefetcher.activate()
    prefetcher.get_model(SECOND)
    assert loads == [(SECOND, False)]
