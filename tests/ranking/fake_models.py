"""Fake models, so that a search over many of them runs quickly."""

import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

import depara
from depara.core import deadline
from depara.core.model_metadata import Layer, ModelMetadata, Preprocessing
from depara.engine.pipeline import Engine
from depara.engine.requests import ExtractionResult
from depara.errors import DownloadError
from depara.ranking import scheduler, search
from tests.factories import make_classification_pairs


@dataclass
class FakeModels:
    """Fake models whose features are noise plus ``signal`` times the image's mean color."""

    signal: dict = field(default_factory=dict)
    """By a model's name, or by its name and size."""
    seconds_per_image: float = 0
    now: float = 0
    images: dict = field(default_factory=dict)
    """The number of images that each spec has been run on."""
    features: dict = field(default_factory=dict)
    """The latest features of each spec."""
    events: list = field(default_factory=list)
    download_seconds: dict = field(default_factory=dict)
    """By the name of a model that is not cached. None makes the download fail."""

    def perf_counter(self):
        return self.now

    time = perf_counter

    def extract(self, job):
        spec = job.spec
        (request,) = job.requests
        self.events.append(("run", spec.model))
        for _ in range(len(request.row_keys) - self.images.get(spec, 0)):
            job.deadline.check()
            self.now += self.seconds_per_image
            self.images[spec] = self.images.get(spec, 0) + 1
        signal = self.signal.get((spec.model, spec.size), self.signal.get(spec.model, 0))
        colors = np.array([pixels.mean(axis=(0, 1)) / 255 for pixels in request.images.pixels])
        seeds = (zlib.crc32(f"{spec}{digest}".encode()) for digest in request.row_keys)
        features = np.array([np.random.default_rng(seed).normal(size=8) for seed in seeds])
        features[:, :3] += signal * colors
        self.features[spec] = features
        metadata = ModelMetadata(
            model=spec.model,
            digest=spec.model,
            first_weights=(),
            preprocessing=Preprocessing(size=spec.size or 224),
            layers={"out": Layer(name="out", shape=(8,), layout="vector", parameters=1, macs=1)},
            untappable={},
            candidates=("out",),
            head=None,
        )
        layers = job.resolve_layers(metadata)
        return ExtractionResult(metadata, "cpu", layers, {request: {"out": features}}, "float32")

    @contextmanager
    def patch_engine(self):
        """Patch feature extraction, downloads and the clock."""

        def start_job(_, job):
            return lambda: self.extract(job)

        def is_download_needed(spec, _):
            return spec.model in self.download_seconds

        def start_download(spec, catalog):
            self.events.append(("download", spec.model))
            return FakeDownload(self, spec.model) if is_download_needed(spec, catalog) else None

        with ExitStack() as stack:
            stack.enter_context(patch.object(Engine, "_start_job", start_job))
            stack.enter_context(patch.object(Engine, "prefetch", lambda *_: None))
            stack.enter_context(patch.object(scheduler, "start_download", start_download))
            stack.enter_context(patch.object(scheduler, "is_download_needed", is_download_needed))
            stack.enter_context(patch.object(scheduler, "find_missing_weights", lambda *_: None))
            for module in (deadline, search):
                stack.enter_context(patch.object(module, "time", self))
            yield self


@dataclass
class FakeDownload:
    """Advances the fake clock, and fails as a real download does."""

    models: FakeModels
    name: str

    def wait(self, timeout):
        seconds = self.models.download_seconds[self.name]
        self.models.now += min(seconds or 0, timeout)
        if seconds is None or seconds > timeout:
            raise DownloadError(f"Cannot download {self.name}.")

    def cancel(self):
        pass


def rank_on_shuffled_labels(runs, per_class, models, **options):
    """Return the reports of ``runs`` rankings of fake ``models`` on random labels."""
    images = [image for image, _ in make_classification_pairs(per_class, classes=2)]
    reports = []
    for seed in range(runs):
        labels = np.random.default_rng(seed).permutation(["a", "b"] * per_class).tolist()
        with FakeModels().patch_engine():
            pairs = list(zip(images, labels, strict=True))
            reports.append(depara.rank_models(models, target_data=pairs, **options))
    return reports
