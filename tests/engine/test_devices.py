"""Device-specific and cluster-specific behavior, with the hardware mocked."""

from contextlib import nullcontext

import pytest
import torch

import depara
from depara.engine import devices, features, preprocessing
from tests.factories import (
    EFFICIENTNET,
    RESNET,
    VIT,
    dump_without_timing,
    make_classification_pairs,
    make_images,
)


@pytest.fixture
def unusable_gpu(monkeypatch):
    ones = torch.ones

    def fail_on_cuda(*shape, device=None, **options):
        if device and torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(devices, "ACCELERATORS", ("cuda",))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_on_cuda)
    devices.resolve_device.cache_clear()
    yield
    devices.resolve_device.cache_clear()


@pytest.mark.usefixtures("unusable_gpu")
def test_auto_skips_an_unusable_gpu():
    with pytest.warns(depara.DeparaWarning, match="no kernel image.*The CPU is used") as caught:
        report = depara.rank_models([RESNET, VIT], target_data=make_classification_pairs(4))
    assert sum("CPU is used" in str(warning.message) for warning in caught) == 1
    assert [info.device for info in report.models.values()] == ["cpu", "cpu"]
    with pytest.raises(depara.DeparaError, match="'cuda' cannot run a small test"):
        depara.rank_models([RESNET], target_data=make_classification_pairs(4), device="cuda")


def test_missing_device_is_named_in_the_error():
    with pytest.raises(depara.DeparaError, match="no device 'cuda:63'"):
        depara.rank_models([RESNET], target=VIT, images=4, device="cuda:63")


def test_blocks_that_torch_has_cached_count_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1e9, 10e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 9e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2e9)
    assert devices.get_memory_budget(torch.device("cuda"), default=0) == 4e9


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("bad allocation"),
        MemoryError(),
    ],
)
def test_a_batch_is_halved_when_windows_runs_out_of_memory(monkeypatch, error):
    sizes = []

    def resize_with_memory_limit(pixels, size):
        sizes.append(len(pixels))
        if len(pixels) > 6:
            raise error
        return preprocessing.resize_batch(pixels, size)

    monkeypatch.setattr(features, "resize_batch", resize_with_memory_limit)
    assert depara.select_layer(RESNET, target_data=make_classification_pairs(4)).ranking
    assert sizes == [12, 6, 6]


def test_each_image_is_resized_once_for_each_size(monkeypatch):
    sizes = []
    interpolate = torch.nn.functional.interpolate

    def interpolate_and_count(image, size, **options):
        sizes.extend(size[:1] * (image.dtype == torch.uint8))
        return interpolate(image, size, **options)

    def rank():
        models = [RESNET, "test_resnet,weights=random,size=40", VIT]
        return depara.rank_models(
            models, target=EFFICIENTNET, probe=make_images(6, size=50), cache=False
        )

    monkeypatch.setattr(torch.nn.functional, "interpolate", interpolate_and_count)
    report = rank()
    assert sizes == [32] * 6 + [40] * 6
    monkeypatch.setattr(preprocessing, "_MAX_CACHED_BYTES", 0)
    assert dump_without_timing(rank()) == dump_without_timing(report)


@pytest.mark.parametrize(
    ("device", "expected"),
    [("auto", ({"num_gpus": 1, "num_cpus": 3, "max_calls": 0}, 5)), ("cpu", ({"num_cpus": 2}, 15))],
)
@pytest.mark.needs("ray")
def test_cores_are_divided_among_gpu_tasks(device, expected):
    from depara.engine.ray_executor import compute_task_resources

    nodes = [{"CPU": 2.0}, {"CPU": 12.0, "GPU": 4.0}, {"CPU": 16.0, "GPU": 1.0}]
    assert compute_task_resources(nodes, device) == expected


class FakeRemoteExecutor:
    """An executor that allows device access only inside its tasks."""

    lookahead = 0
    is_remote = True
    is_working = False

    def start(self, function, argument):
        self.is_working = True
        result = function(argument, lambda *_: None)
        self.is_working = False
        return lambda: result

    def share(self, value):
        return lambda: value


def test_with_a_cluster_the_driver_needs_no_device(monkeypatch, tmp_path):
    arguments = RESNET, make_classification_pairs(5), tmp_path
    options = {"test": make_classification_pairs(3, seed=1), "overwrite": True}
    expected = dump_without_timing(depara.few_shot(*arguments, **options))
    cluster = FakeRemoteExecutor()
    devices.resolve_device.cache_clear()
    monkeypatch.setattr("depara.engine.pipeline.open_executor", lambda _: nullcontext(cluster))
    for module_name in ("engine.extraction", "training.learner"):
        monkeypatch.setattr(
            f"depara.{module_name}.resolve_device",
            lambda _: torch.device("cpu") if cluster.is_working else pytest.fail("on the driver"),
        )
    assert dump_without_timing(depara.few_shot(*arguments, **options)) == expected
    assert depara.train(*arguments, epochs=1, **options).history
