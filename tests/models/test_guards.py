"""Models that would give wrong features without any error."""

from collections import OrderedDict
from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import prune

import depara
from depara.models.heads import Classifier
from depara.models.loading import load_model
from depara.models.traced_model import fork_seeded_rng
from tests.factories import make_network
from tests.models.round_trip import (
    assert_relatively_close,
    assert_training_round_trip,
    make_image_batch,
)

ARRAYS, BATCH = make_image_batch(32)
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class CachedBias(nn.Module):
    """Caches a tensor derived from a weight, as LeViT does."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(12, 1, 1))
        self.cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = 2 * self.bias.detach()
        return x + self.cache


def build_net_with_step(step, seed=0):
    children = list(make_network(seed).named_children())
    return nn.Sequential(OrderedDict([*children[:2], ("step", step), *children[2:]])).eval()


def make_spec(model, **options):
    return depara.model_spec(model, size=32, mean=0, std=1, **options)


@pytest.mark.parametrize(
    "function",
    [
        nn.functional.dropout,
        lambda x: x[:, :, torch.randperm(16)],
        lambda x, generator=torch.Generator(): x + torch.randn(x.shape, generator=generator),  # noqa: B008
    ],
)
def test_nondeterministic_model_is_rejected(function):
    with pytest.raises(depara.ModelError, match="is nondeterministic"):
        load_model(make_spec(build_net_with_step(FunctionModule(function))))


def test_random_draw_without_effect_is_allowed():
    assert load_model(
        make_spec(build_net_with_step(FunctionModule(lambda x: x + 0 * torch.rand(1))))
    ).metadata.candidates


def test_no_tensor_is_cached_before_weights_load(tmp_path):
    saved = build_net_with_step(CachedBias(), seed=1)
    built = build_net_with_step(CachedBias(), seed=2)
    torch.save(saved.state_dict(), tmp_path / "a.pt")
    encoder = depara.load_encoder(make_spec(built, weights=tmp_path / "a.pt"), "fc")
    assert_relatively_close(encoder(BATCH), saved(BATCH))


def test_plain_tensors_move_with_the_module_and_are_not_saved():
    model = build_net_with_step(CachedBias())
    model.step.table = torch.ones(3)
    module = load_model(make_spec(model)).module.to("meta")
    assert module.step.table.is_meta
    assert module.step.cache.is_meta
    assert module.state_dict().keys() == model.state_dict().keys()


def test_freezing_includes_modules_without_capturable_output():
    network = load_model(depara.model_spec("xcit_nano_12_p16_224,weights=random,size=32"))
    classifier = Classifier(network, "blocks.1", 2)
    classifier.freeze_to("blocks.0")
    classifier.train()(BATCH).sum().backward()
    trainable_names = [
        n for n, weight in classifier.backbone.named_parameters() if weight.grad is not None
    ]
    assert trainable_names == [
        f"blocks.1.{name}" for name, _ in network.module.blocks[1].named_parameters()
    ]


def test_mps_generator_is_seeded_and_restored(monkeypatch):
    backend = Mock()
    device = torch.device("mps")
    monkeypatch.setattr(torch, "mps", backend)
    with fork_seeded_rng(5, device):
        backend.manual_seed.assert_called_once_with(5)
    backend.set_rng_state.assert_called_once_with(backend.get_rng_state.return_value, device)


def save_model_with_processor(directory, processor):
    model = hf.ViTModel(hf.ViTConfig(**VIT, image_size=32, patch_size=8)).eval()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("MobileViT", {"do_center_crop": False}),
        ("EfficientNet", {"include_top": True, "rescale_offset": True}),
        ("ViT", {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 56]}),
        ("ViT", {"rescale_factor": 1 / 127.5, "do_normalize": False}),
    ],
)
def test_model_input_matches_image_processor(tmp_path, family, options):
    processor = getattr(hf, f"{family}ImageProcessor")(size={"height": 32, "width": 32}, **options)
    model = save_model_with_processor(tmp_path, processor)
    expected = model(**processor(images=ARRAYS, return_tensors="pt")).last_hidden_state
    assert_relatively_close(depara.load_encoder(f"hf:{tmp_path}")(BATCH), expected)
    assert_training_round_trip(f"hf:{tmp_path}", tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "options"), [("Siglip2", {}), ("SuperPoint", {"do_grayscale": True})]
)
def test_unsupported_processor_is_rejected(tmp_path, family, options):
    save_model_with_processor(tmp_path, getattr(hf, f"{family}ImageProcessor")(**options))
    with pytest.raises(depara.ModelError, match="does more than resize"):
        depara.load_encoder(f"hf:{tmp_path}")


def test_hiera_masking_is_disabled(tmp_path):
    decoder = {"decoder_hidden_size": 8, "decoder_depth": 1, "decoder_num_heads": 1}
    config = hf.HieraConfig(embed_dim=8, depths=[1] * 4, **decoder)
    masked = hf.HieraForPreTraining(config)
    plain = hf.HieraModel(config, add_pooling_layer=False)
    plain.load_state_dict(masked.hiera.state_dict())
    masked.save_pretrained(tmp_path)
    hf.ViTImageProcessor(do_normalize=False).save_pretrained(tmp_path)
    batch = make_image_batch(224)[1]
    assert_relatively_close(
        depara.load_encoder(f"hf:{tmp_path}")(batch), plain.eval()(batch).last_hidden_state
    )


def test_a_module_that_runs_through_a_closure_is_refused_and_unchanged():
    network = make_network().train()
    original_forward = network.blocks.forward
    network.blocks.forward = lambda x: original_forward(x)
    expected = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    with pytest.raises(depara.ModelError, match="original's layers"):
        load_model(depara.model_spec(network, size=32))
    torch.testing.assert_close(network.state_dict(), expected)
    assert network(BATCH).shape == (len(BATCH), 5)


def test_random_weights_replace_those_of_a_pruned_layer():
    network = make_network(seed=1)
    prune.l1_unstructured(network.stem, "weight", 0.3)
    module = load_model(depara.model_spec(network, size=32, weights="random")).module
    assert not torch.allclose(module.stem.weight, network.stem.weight)


def test_distributed_data_parallel_is_unwrapped():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(make_network())
        assert "blocks.1" in load_model(depara.model_spec(wrapped, size=32)).metadata.layers
    finally:
        torch.distributed.destroy_process_group()
