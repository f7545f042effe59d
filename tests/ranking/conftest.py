import pytest

from tests.ranking.fake_models import FakeModels


@pytest.fixture
def fake_models():
    with FakeModels().patch_engine() as fakes:
        yield fakes
