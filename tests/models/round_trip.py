"""Round-trip assertions that the sweeps apply to every model."""

import torch
from torch import nn

import depara
from depara.models.checkpoints import load_weights
from depara.models.hooks import compute_layer_output
from depara.models.loading import load_model
from depara.models.tracing import iter_float_tensors, make_sample_input
from tests.factories import make_classification_pairs, make_images


def make_image_batch(size):
    """Return two images, as arrays and as a batch with values in 0..1."""
    arrays = make_images(2, size=size)
    return list(arrays), torch.tensor(arrays).permute(0, 3, 1, 2) / 255


def capture_module_output(module, run_model):
    """Return the last output of `module` while `run_model` calls the whole model."""
    outputs = []

    def record_output(_module, _inputs, output):
        outputs.append(next(iter_float_tensors(output)).clone())

    with module.register_forward_hook(record_output), torch.no_grad():
        run_model()
    return outputs[-1]


def calibrate_batch_norms(model, run_model):
    """Set batch-norm statistics from one pass, so that random weights give nonzero features."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    model.eval()
    for norm in norms:
        norm.train().momentum = 1
    if norms:
        with torch.no_grad():
            run_model()
    for norm in norms:
        norm.eval().running_var.add_(0.1 * norm.running_var.mean())


def assert_relatively_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= 2e-3 * expected.norm()


def assert_training_round_trip(name, output_directory):
    """Assert that a saved run rebuilds the architecture that it was trained from."""
    test = make_classification_pairs(1, 2, seed=1)
    depara.train(name, make_classification_pairs(2, 2), output_directory, test=test, epochs=1)
    saved = load_model(depara.model_spec(output_directory)).module
    original = load_model(depara.model_spec(name))
    load_weights(original.module, saved.backbone.state_dict())
    original.module.train().eval()  # clears tensors that were cached from the earlier weights
    images = make_sample_input(original.metadata.preprocessing.size)
    assert saved(images).isfinite().all()
    assert_relatively_close(
        compute_layer_output(saved.backbone, images, saved.cut.name),
        compute_layer_output(original.module, images, saved.cut.name),
    )
