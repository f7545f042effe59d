"""Device capabilities and the ``--precision auto`` rules. This module does not import torch."""

from depara.core.model_metadata import ModelMetadata
from depara.core.records import Record
from depara.options.base import Precision, PrecisionChoice

# bfloat16 speeds up only matrix products. A MobileNet has 10 MACs per activation, and
# a ResNet or a transformer over 60. Overhead dominates the run time of a very small model.
_MIN_MACS_PER_ACTIVATION = 30
_MIN_MACS = 1e8
# On a GPU, the first pass of each precision and batch size takes about a second. Checking the
# features needs two such passes, which is more than bfloat16 saves on a smaller model.
_MIN_GPU_INFERENCE_MACS = 1e10


class Hardware(Record):
    """The capabilities of a resolved device."""

    device: str
    """The device's name in reports and cache keys."""
    has_bfloat16: bool

    def resolve_inference_precision(
        self, requested: PrecisionChoice, metadata: ModelMetadata
    ) -> PrecisionChoice:
        """Resolve the ``requested`` precision for inference, as far as possible without running.

        The result stays ``auto`` if bfloat16 is faster, because its features must then be compared
        with float32's. Speed is judged by a rule and not by timing, so that load does not change a
        report.
        """
        if requested != "auto":
            return requested
        min_macs = _MIN_MACS if self.device == "cpu" else _MIN_GPU_INFERENCE_MACS
        return "auto" if self._is_bfloat16_faster(metadata, min_macs) else "float32"

    def resolve_training_precision(
        self, requested: PrecisionChoice, metadata: ModelMetadata
    ) -> Precision:
        """Resolve the ``requested`` precision for training."""
        if requested != "auto":
            return requested
        return "bfloat16" if self._is_bfloat16_faster(metadata, _MIN_MACS) else "float32"

    def _is_bfloat16_faster(self, metadata: ModelMetadata, min_macs: float) -> bool:
        macs = metadata.layers[metadata.candidates[-1]].macs
        is_compute_bound = macs >= _MIN_MACS_PER_ACTIVATION * metadata.activation_count
        return self.has_bfloat16 and macs >= min_macs and is_compute_bound
