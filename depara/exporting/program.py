"""Trace an encoder with ``torch.export``, verify an exported model, and write a ``.pt2`` file."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_structure

from depara.errors import ModelError
from depara.exporting.encoder import ClassifierEncoder, Encoder
from depara.exporting.report import METADATA_KEY, ExportReport

_MAX_RELATIVE_ERROR = 2e-3
"""Rounding errors are far below this limit, and a wrong operator is far above it."""
aten = torch.ops.aten
_ASSERT_METADATA = aten._assert_tensor_metadata.default


class VerifiableEncoder(nn.Module):
    """Returns an exported file's outputs and then, for a classifier, the inputs of its head.

    A kernel head's outputs do not depend on its inputs for images that are far from its training
    images, as random ones are. So those inputs are verified too, and then removed from the file.

    Args:
        encoder: The module to export.
        has_decoded_outputs: Whether a classifier has the ONNX file's outputs, or only its own.
    """

    def __init__(self, encoder: Encoder, *, has_decoded_outputs: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.has_decoded_outputs = has_decoded_outputs
        self.training = False

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Preprocess ``images``, and run the encoder."""
        encoder = self.encoder
        if not isinstance(encoder, ClassifierEncoder):
            return (encoder(images),)
        features = encoder.extract_features(images)
        head_inputs = torch.cat([x for by_layer in features for x in by_layer.values()], dim=1)
        outputs = encoder.apply_head(features)
        if self.has_decoded_outputs:
            return *encoder.decoder.build_onnx_outputs(outputs).values(), head_inputs
        return outputs, head_inputs


@torch.no_grad()
def verify_outputs(
    encoder: Encoder,
    run_exported: Callable[[Tensor], Sequence[ArrayLike]],
    *,
    fixed_size: bool = False,
) -> float:
    """Compare an exported model with ``encoder``, on random landscape and portrait images.

    Args:
        encoder: The reference module.
        run_exported: Runs the exported model on a batch of images. It returns the encoder's
            output, optionally followed by the inputs of a classifier's head.
        fixed_size: Whether the exported model takes only images of the encoder's input size.

    Returns:
        The maximum absolute error of the encoder's output, relative to its largest value.

    Raises:
        ModelError: If the shapes differ, or an error exceeds ``_MAX_RELATIVE_ERROR``.
    """
    size = encoder.input_size
    generator = torch.Generator().manual_seed(0)
    errors_by_batch = []
    for count, *sides in ((3, size + 3, 2 * size), (1, size + 1, size * 3 // 4)):
        shape = (count, 3, size, size) if fixed_size else (count, 3, *sides)
        images = torch.empty(shape).uniform_(encoder.black, encoder.white, generator=generator)
        pairs = zip(run_exported(images), VerifiableEncoder(encoder)(images), strict=False)
        errors_by_batch.append(
            [
                _compute_relative_error(torch.as_tensor(actual), expected)
                for actual, expected in pairs
            ]
        )
    errors = torch.tensor(errors_by_batch)
    if not errors.max() <= _MAX_RELATIVE_ERROR:  # negated, so that NaN fails
        raise ModelError(
            f"The exported outputs would differ from the model's by {errors.max():.1%}."
        )
    return float(errors[:, 0].max())


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise ModelError(
            f"The exported output has shape {tuple(actual.shape)}, "
            f"but the model's has shape {tuple(expected.shape)}."
        )
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-6))


def capture_program(module: nn.Module, image_size: int, *, fixed_size: bool) -> ExportedProgram:
    """Trace ``module`` with a dynamic batch size.

    The program contains no unused weights and no local paths. Its graph is edited in place, because
    a second trace would take longer than the rest of the export.

    Args:
        module: The module, whose input is (n, 3, height, width).
        image_size: The model's input size, which sets the size of the example input.
        fixed_size: Whether the height and width are ``image_size``, or are dynamic.
    """
    sides = (image_size, image_size) if fixed_size else (image_size + 5, image_size + 8)
    example = torch.zeros(2, 3, *sides)
    dynamic_axes = dict.fromkeys((0,) if fixed_size else (0, 2, 3), Dim.DYNAMIC)
    with _disable_inplace(module):
        program = torch.export.export(
            module, (example,), dynamic_shapes=(dynamic_axes,), strict=False
        )
    for node in program.graph.find_nodes(op="call_function", target=_ASSERT_METADATA):
        program.graph.erase_node(node)  # it asserts that the device is the CPU
    _remove_unused_weights(program)
    for submodule in program.graph_module.modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.nodes:
                node.meta.pop("stack_trace", None)
    program.graph_module.recompile()
    return program


@contextmanager
def _disable_inplace(root: nn.Module) -> Iterator[None]:
    """Disable in-place activations, which trace many times slower with a dynamic batch size."""
    inplace_modules = [module for module in root.modules() if vars(module).get("inplace") is True]
    try:
        for module in inplace_modules:
            vars(module)["inplace"] = False
        yield
    finally:
        for module in inplace_modules:
            vars(module)["inplace"] = True


def _remove_unused_weights(program: ExportedProgram) -> None:
    input_specs = program.graph_signature.input_specs
    for node, spec in list(
        zip(program.graph.find_nodes(op="placeholder"), input_specs, strict=True)
    ):
        if not node.users and spec.kind != InputKind.USER_INPUT:
            program.graph.erase_node(node)
            input_specs.remove(spec)
    used_names = {spec.target for spec in input_specs}
    for weights in (program.state_dict, program.constants):
        for name in weights.keys() - used_names:
            del weights[name]


def serialize_pt2(encoder: Encoder, report: ExportReport) -> tuple[bytes, ExportReport]:
    """Return the ``torch.export`` program's bytes, and ``report`` with its relative error."""
    fixed_size = report.fixed_size is not None
    program = capture_program(VerifiableEncoder(encoder), encoder.input_size, fixed_size=fixed_size)
    (images,) = program.graph.find_nodes(op="placeholder")[-1:]
    _use_input_device(program, images)
    with program.graph.inserting_after(images):  # integer images would saturate to white
        program.graph.call_function(_ASSERT_METADATA, (images,), {"dtype": torch.float32})
    program.graph_module.recompile()
    program.example_inputs = None
    difference = verify_outputs(encoder, program.module(), fixed_size=fixed_size)
    _keep_first_output(program)
    buffer = io.BytesIO()
    with warnings.catch_warnings():  # it concerns only non-contiguous tensors that are on a GPU
        warnings.filterwarnings("ignore", "No complete tensor found")
        torch.export.save(program, buffer, extra_files={METADATA_KEY: report.to_json()})
    return buffer.getvalue(), report.model_copy(update={"difference": difference})


def _keep_first_output(program: ExportedProgram) -> None:
    """Make ``program``, which returns a tuple, return only its first tensor."""
    output_node = program.graph.output_node()
    (outputs,) = cast(tuple[tuple[Node, ...]], output_node.args)
    output_specs = program.graph_signature.output_specs
    del output_specs[1:]
    output_node.args = (outputs[:1],)
    for node in outputs[1:]:
        program.graph.erase_node(node)
    signature = program.module_call_graph[0].signature
    assert signature
    signature.out_spec = tree_structure(torch.empty(0))
    program.graph_module.recompile()


def _use_input_device(program: ExportedProgram, images: Node) -> None:
    """Move constants and new tensors, which tracing fixes on the CPU, to the input's device.

    Args:
        program: The program, which is edited in place.
        images: The placeholder node of the input.
    """
    graph = program.graph
    input_specs = program.graph_signature.input_specs
    constants = {spec.arg.name for spec in input_specs if spec.kind == InputKind.CONSTANT_TENSOR}
    for node in list(graph.nodes):
        arguments = *node.args, *node.kwargs.values()
        if node.name not in constants and not any(
            isinstance(argument, torch.device) for argument in arguments
        ):
            continue
        value = node.meta["val"]
        if getattr(node.target, "overloadpacket", None) is aten.to:
            node.target = aten.to.dtype
            node.args = (node.args[0], value.dtype)
            node.kwargs = {}
            continue
        users = list(node.users)
        with graph.inserting_before((images if node.name in constants else node).next):
            device_reference = graph.call_function(
                aten.new_empty.default, (images, [0]), {"dtype": value.dtype}
            )
            moved = graph.call_function(aten.to.other, (node, device_reference))
        device_reference.meta["val"] = value.new_empty(0)
        moved.meta["val"] = value
        for user in users:
            user.replace_input_with(node, moved)
