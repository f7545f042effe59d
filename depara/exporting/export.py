"""``depara export`` and ``load_encoder``: build an encoder, and write it as a standalone file."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

import numpy as np

from depara.core.files import check_writable, expand_user, is_file, write_bytes
from depara.core.model_spec import MANIFEST_FILENAME, ModelSpec, model_spec, parse_spec
from depara.core.overwrite import require_replaceable
from depara.errors import ModelError, UsageError, prefix_model_errors, summarize_error
from depara.exporting.encoder import HEAD_LAYER, ClassifierEncoder, Encoder
from depara.exporting.onnx_file import serialize_onnx
from depara.exporting.onnx_runtime import require_onnx_extra
from depara.exporting.program import serialize_pt2
from depara.exporting.quantization import quantize_classifier
from depara.exporting.report import ExportFormat, ExportReport
from depara.exporting.safetensors_file import serialize_safetensors
from depara.fewshot.saved import load_saved_classifier, load_trained_classifier
from depara.models.catalog import get_licenses, load_bundled_catalog
from depara.models.loading import load_model
from depara.models.traced_model import truncate_model
from depara.options.base import to_flag
from depara.options.common import ResizeOptions
from depara.options.deployment import EncoderOptions, ExportOptions
from depara.reports.base import get_run_info
from depara.reports.provenance import ModelAtLayer
from depara.storage.directories import find_missing_backbone, read_manifest, resolve_backbone_spec
from depara.storage.manifests import FewShotManifest, Manifest, TrainManifest
from depara.tasks.splits import read_labeled_dataset
from depara_probes import ResizeConfig

_MAX_ROUNDING_FRACTION = 0.1  # of the targets' standard deviation, which costs 0.001 of R²


def load_encoder(options: EncoderOptions) -> Encoder:
    """Load a model truncated at a layer, in eval mode. See :func:`depara.load_encoder`."""
    spec = model_spec(options.model)
    spec = replace(spec, layer=options.layer or spec.layer)
    manifest = _find_manifest(spec)
    resize_config = _resolve_resize_config(options, options.model, manifest)
    return _build_encoder(spec, manifest, resize_config)


def export(options: ExportOptions) -> ExportReport:
    """Write :func:`load_encoder`'s module in the format that the file's extension names."""
    start_time = time.perf_counter()
    path = expand_user(options.out)
    spec = model_spec(options.model)
    check_writable(path)
    require_replaceable(path, overwrite=options.overwrite)
    file_format = _infer_format(path)
    manifest = _find_manifest(spec)
    _validate_options(options, file_format, is_classifier=_is_classifier_spec(spec, manifest))
    dataset = None
    if manifest and options.data is not None:
        dataset = read_labeled_dataset(
            options.data,
            options,
            manifest.task,
            to_learn=False,
            column_titles=manifest.column_titles,
        )
    resize_config = _resolve_resize_config(options, options.model, manifest)
    if file_format == "safetensors":
        encoder = _build_linear_classifier(spec, manifest, resize_config)
    else:
        encoder = _build_encoder(spec, manifest, resize_config)

    has_head = isinstance(encoder, ClassifierEncoder)
    _require_float32_resolution(encoder)
    linear_head = manifest.linear if isinstance(manifest, TrainManifest) else None
    replaces_head = file_format == "safetensors" and linear_head is not None
    head_fields = {"task", "classes", "temperature", "scale"}
    report = ExportReport(
        model=_format_portable_name(
            spec if manifest else replace(spec, model=encoder.metadata.model)
        ),
        digest=encoder.metadata.digest,
        layer=encoder.output,
        preprocessing=encoder.metadata.preprocessing,
        fit=encoder.fit,
        black=encoder.black,
        white=encoder.white,
        format=file_format,
        input_size=encoder.input_size,
        fixed_size=encoder.input_size if options.fixed_size else None,
        **(
            encoder.decoder.decoding.model_dump(include=head_fields)
            if isinstance(encoder, ClassifierEncoder)
            else {}
        ),
        pixel_range=resize_config.pixel_range,
        licenses=manifest.licenses
        if manifest
        else get_licenses({spec.model: spec}, load_bundled_catalog()),
        replaces_head=replaces_head,
        accuracy=linear_head.accuracy if linear_head and replaces_head else None,
        omits_head=manifest is not None and spec.layer is None and not has_head,
        **get_run_info(start_time),
    )
    with convert_export_errors(spec, file_format):
        if file_format == "safetensors":
            assert manifest and isinstance(encoder, ClassifierEncoder)  # noqa: PT018
            content, report = serialize_safetensors(encoder, report, manifest.lineage)
        else:
            serialize = serialize_onnx if file_format == "onnx" else serialize_pt2
            content, report = serialize(encoder, report)
    if dataset is not None:
        assert manifest and isinstance(encoder, ClassifierEncoder)  # noqa: PT018
        framing = replace(manifest.framing, fit=encoder.fit, pixel_range=resize_config.pixel_range)
        manifest = manifest.model_copy(update={"framing": framing})
        content, report = quantize_classifier(content, report, encoder, manifest, dataset)
    write_bytes(path, content)
    return report.model_copy(
        update={"bytes": len(content), "file": str(path), **get_run_info(start_time)}
    )


def _require_float32_resolution(encoder: Encoder) -> None:
    """Raise ``ModelError`` if rounding a regressor's outputs to float32 would erase differences."""
    if not isinstance(encoder, ClassifierEncoder) or encoder.decoder.decoding.task != "regression":
        return
    (deviation,), (mean,) = encoder.decoder.get_affine_parameters()
    if np.spacing(np.float32(abs(mean))) > _MAX_ROUNDING_FRACTION * deviation:
        raise ModelError(
            f"The targets vary by about {deviation:.3g} around {mean:.3g}, which float32 "
            "cannot resolve. Subtract a constant from them, and fit again."
        )


def _validate_options(
    options: ExportOptions, file_format: ExportFormat, *, is_classifier: bool
) -> None:
    if options.fixed_size and file_format == "safetensors":
        raise UsageError("--fixed-size has no effect on a .safetensors file, which has no resize.")
    if not options.quantize:
        unused = [*options.get_label_options(), *([] if options.data is None else ["data"])]
        if unused:
            raise UsageError(f"{to_flag(unused[-1])} has no effect without --quantize.")
    elif file_format != "onnx":
        raise UsageError("--quantize needs an --out that ends in .onnx.")
    elif not is_classifier:
        raise UsageError(
            "--quantize needs a saved classifier, so that its accuracy can be tested. "
            "Name its directory as DIR,layer=head."
        )
    elif options.data is None:
        raise UsageError("--quantize needs --data: labeled images to calibrate and to test on.")


def _find_manifest(spec: ModelSpec) -> Manifest | None:
    """Read the manifest if ``spec`` names a saved classifier's directory."""
    directory = spec.run_directory
    if directory and is_file(directory / MANIFEST_FILENAME):
        return read_manifest(directory)
    return None


def _is_classifier_spec(spec: ModelSpec, manifest: Manifest | None) -> bool:
    """Return whether ``spec`` names a whole classifier, and not a layer of its backbone.

    Without ``layer=``, the directory of ``train`` names its backbone. ``rank-models`` writes
    either kind of manifest, depending on the data, so its directory always names the classifier.
    """
    if isinstance(manifest, TrainManifest):
        return spec.layer == HEAD_LAYER or (spec.layer is None and bool(manifest.resume_key))
    return manifest is not None


def _resolve_resize_config(
    options: ResizeOptions, model: object, manifest: Manifest | None
) -> ResizeConfig:
    """Take each setting from ``options``, or else from a ranking's row or a saved classifier."""
    ranked = model.get_resize_config() if isinstance(model, ModelAtLayer) else None
    stored = ranked or (manifest.framing if manifest else ResizeConfig())
    return ResizeConfig(options.fit or stored.fit, options.parsed_pixel_range or stored.pixel_range)


def _build_encoder(
    spec: ModelSpec, manifest: Manifest | None, resize_config: ResizeConfig
) -> Encoder:
    if spec.run_directory and manifest and _is_classifier_spec(spec, manifest):
        classifier = load_saved_classifier(
            spec.run_directory, _resolve_backbone_override(spec, manifest)
        )
        return ClassifierEncoder(classifier, manifest, resize_config).eval()
    with prefix_model_errors(str(spec.strip_layer_and_name())):
        network = load_model(spec)
        metadata = network.metadata
        layer = metadata.find_layer(spec.layer) if spec.layer else metadata.candidates[-1]
        return Encoder(truncate_model(network, layer), layer, resize_config).eval()


def _build_linear_classifier(
    spec: ModelSpec, manifest: Manifest | None, resize_config: ResizeConfig
) -> Encoder:
    """Load a training run with its linear head, which is the only head that timm can hold."""
    directory = spec.run_directory
    if not (directory and isinstance(manifest, TrainManifest) and spec.layer in (None, HEAD_LAYER)):
        raise UsageError(
            "A .safetensors export needs the whole classifier in a directory that train wrote. "
            "For other models, write a .onnx or .pt2 file."
        )
    classifier = load_trained_classifier(
        directory,
        manifest.model_copy(update={"layers": {}}),
        _resolve_backbone_override(spec, manifest),
    )
    decoding = manifest.linear.decoding if manifest.linear else manifest
    return ClassifierEncoder(classifier, decoding, resize_config).eval()


def _resolve_backbone_override(spec: ModelSpec, manifest: Manifest) -> ModelSpec | None:
    """Return the backbone in ``py:FILE.py:FUNCTION,weights=DIR``, or in ``DIR,weights=FILE``.

    The second form names the new path of a frozen classifier's checkpoint.

    Returns:
        None if ``spec`` names the directory itself, whose manifest then names the backbone.

    Raises:
        UsageError: If ``spec`` has a key that does not apply to a whole classifier.
    """
    directory = spec.run_directory
    assert directory
    has_own_weights = isinstance(manifest, TrainManifest)
    has_keys = any([has_own_weights and spec.weights, spec.key, spec.size, spec.mean, spec.std])
    if spec.layer not in (None, HEAD_LAYER) or (has_keys and not spec.is_user_code):
        raise UsageError(
            f"The classifier in {directory} takes no key but layer=head. "
            "For another layer, name its backbone."
        )
    if not (spec.is_user_code or spec.weights):
        return None
    if not isinstance(manifest, FewShotManifest):
        return replace(spec, weights=None)
    backbone = find_missing_backbone(directory, manifest)
    if not spec.is_user_code:
        return replace(resolve_backbone_spec(directory, backbone, None), weights=spec.weights)
    if backbone.model:
        stored_spec = parse_spec(backbone.model, directory).resolve_paths(directory)
        return replace(spec, weights=stored_spec.weights)
    return replace(spec, weights=None)


@contextmanager
def convert_export_errors(spec: ModelSpec, file_format: ExportFormat) -> Iterator[None]:
    """Convert the exporters' errors, which are of every type, to a ``ModelError``."""
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, ModelError) else summarize_error(_get_root_cause(error))
        raise ModelError(f"{spec} cannot be exported as .{file_format}. {reason}") from error


def _infer_format(path: Path) -> ExportFormat:
    extension = path.suffix.lower().removeprefix(".")
    if extension not in get_args(ExportFormat):
        raise UsageError(f"--out must end in .onnx, .pt2 or .safetensors, but got '{path.name}'.")
    if extension == "onnx":
        require_onnx_extra("write a .pt2 file")
    return cast(ExportFormat, extension)


def _format_portable_name(spec: ModelSpec) -> str:
    """Format ``spec`` without directories, so that a shared file reveals no local paths."""
    return str(
        spec.strip_layer_and_name().map_paths(lambda path: expand_user(path).absolute().name)
    )


def _get_root_cause(error: BaseException) -> BaseException:
    """Return the innermost cause. The ONNX exporter's own error names only the failed step."""
    return _get_root_cause(error.__cause__) if error.__cause__ else error
