"""Write a trained classifier as weights that ``timm.create_model`` loads without depara."""

from contextlib import ExitStack
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from depara.core.model_metadata import LibraryCall, Lineage
from depara.errors import ModelError
from depara.exporting.encoder import ClassifierEncoder
from depara.exporting.program import verify_outputs
from depara.exporting.report import ExportReport
from depara.models.provenance import LINEAGE_METADATA_KEY
from depara.models.traced_model import fork_seeded_rng

_MAX_FEATURE_ERROR = 1e-3  # relative to the largest feature


def serialize_safetensors(
    encoder: ClassifierEncoder, report: ExportReport, lineage: Lineage
) -> tuple[bytes, ExportReport]:
    """Return weights for ``timm.create_model``, and ``report`` with that call's arguments.

    Args:
        encoder: A trained backbone with its linear head.
        report: The report, which the file stores.
        lineage: The training images, which depara excludes when it later tests these weights.
    """
    import timm  # slow to import, and the other formats do not need it

    config = getattr(encoder.model, "pretrained_cfg", None)
    if not config:
        raise ModelError("The backbone is not a timm model. Write a .onnx or .pt2 file.")
    name = config["architecture"] + (f".{config['tag']}" if config.get("tag") else "")
    options: dict[str, Any] = {"num_classes": encoder.output.shape[0]}
    if config.get("fixed_input_size"):
        options["img_size"] = encoder.input_size
    with fork_seeded_rng(0):
        timm_model: Any = timm.create_model(name, **options).eval().requires_grad_(False)
    timm_model.load_state_dict(encoder.model.state_dict(), strict=False)
    _fold_head(encoder, timm_model)
    decode = encoder.decoder.apply_inverse_link
    difference = verify_outputs(
        encoder, lambda images: [decode(timm_model(encoder.preprocess(images)))]
    )
    report = report.model_copy(update={"timm": LibraryCall(name=name, options=options)})
    weights = {key: tensor.clone().contiguous() for key, tensor in timm_model.state_dict().items()}
    metadata = {
        "format": "pt",
        LINEAGE_METADATA_KEY: lineage.model_dump_json(),
        **report.to_metadata(),
    }
    content = safetensors.torch.save(weights, metadata)
    return content, report.model_copy(update={"difference": difference})


@torch.no_grad()
def _fold_head(encoder: ClassifierEncoder, timm_model: Any) -> None:
    """Fold the linear head and its calibration into the classifier of ``timm_model``.

    W (x − μ) + b = W x + (b − W μ). A distilled or two-branch model averages several linear layers,
    each with its own input. Each slice of x is assigned to the layer whose input it equals, and a
    layer that is assigned none has zero weights.

    Raises:
        ModelError: If timm's classifier does not receive the head's features.
    """
    classifier = timm_model.get_classifier()
    timm_heads = nn.ModuleList(classifier if isinstance(classifier, tuple) else [classifier])
    layers = [layer for layer in timm_heads.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    size = encoder.input_size
    images = torch.empty(2, 3, size, size).uniform_(
        encoder.black, encoder.white, generator=torch.Generator().manual_seed(0)
    )
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(
                layer.register_forward_pre_hook(
                    lambda module, arguments: inputs.update({module: arguments[0].flatten(1)})
                )
            )
        timm_model(encoder.preprocess(images))

    head = dict(encoder.head.named_buffers())
    weight = encoder.slopes[:, None] * head["weight"]
    bias = encoder.slopes * head["bias"] - weight @ head["mean"] + encoder.offsets
    features = encoder.extract_features(images)[0][encoder.layer][:, : weight.shape[1]]
    tolerance = _MAX_FEATURE_ERROR * float(features.abs().max())
    start = 0
    for layer in layers:
        if layer.bias is None:
            raise ModelError("timm's head has no bias. Write a .onnx or .pt2 file.")
        layer.bias.copy_(bias)
        layer.weight.zero_()
        columns = slice(start, start + layer.weight.shape[1])
        expected = features[:, columns]
        if inputs[layer].shape == expected.shape and inputs[layer].allclose(expected, 0, tolerance):
            layer.weight.copy_((len(layers) * weight[:, columns]).view_as(layer.weight))
            start = columns.stop
    if start != weight.shape[1]:
        raise ModelError(
            f"The head's input is {encoder.layer}, which differs from that of timm's head. "
            "Write a .onnx or .pt2 file, or train it without layer=."
        )
