import pytest

from tests.tasks.dense.factories import write_dense_dataset


@pytest.fixture(scope="session", params=["segmentation", "detection"])
def task(request):
    return request.param


@pytest.fixture(scope="session")
def data(task, tmp_path_factory):
    return write_dense_dataset(tmp_path_factory.mktemp(task), task)


@pytest.fixture(scope="session")
def masks(tmp_path_factory):
    return write_dense_dataset(tmp_path_factory.mktemp("set"), "segmentation")
