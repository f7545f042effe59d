"""Layer discovery and pooling."""

from dataclasses import replace

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import prune

import depara
from depara.core.model_metadata import Layer, ModelMetadata
from depara.models.hooks import compute_layer_output, pool_features, to_feature_grid
from depara.models.loading import infer_metadata, load_model
from tests import oracle
from tests.factories import make_images, make_model_spec, make_network


def load_metadata(model, **options) -> ModelMetadata:
    return load_model(depara.model_spec(model, **options)).metadata


def test_vgg19_has_the_papers_18_layers():
    network = load_model(depara.model_spec("vgg19,weights=random,size=32"))
    names = network.metadata.candidates
    assert all(isinstance(network.module.get_submodule(name), nn.ReLU) for name in names[:17])
    assert (len(names), names[0], names[-1]) == (18, "features.1", "pre_logits")
    assert [network.metadata.layers[name].shape[0] for name in names[-3:]] == [512, 4096, 4096]


def test_a_resnet_is_cut_between_blocks_and_its_cost_is_counted():
    metadata = load_metadata("resnet18,weights=random")
    blocks = [name for stage in "1234" for name in (f"layer{stage}.0", f"layer{stage}")]
    assert metadata.candidates == ("act1", *blocks)
    stem = metadata.layers["act1"]
    assert (stem.parameters, stem.macs) == (64 * 3 * 49 + 128, 64 * 3 * 49 * 112**2)


@pytest.mark.parametrize(
    ("model", "layer", "message"),
    [
        (make_model_spec(), "blocks.0.relu", "runs more than once"),
        (make_model_spec(), "block.0", "Did you mean blocks.0"),
        (make_model_spec(), "conv1", "Did you mean blocks"),
        (
            "torchvision:vit_b_32,weights=random,size=32",
            "encoder.layers.encoder_layer_0.self_attention.out_proj",
            "never called",
        ),
    ],
)
def test_unusable_layer_error_gives_the_reason(model, layer, message):
    with pytest.raises(depara.ModelError, match=f"{message}.*depara layers"):
        load_metadata(model).find_layer(layer)


def test_a_plain_network_with_functional_activations_and_view():
    class LeNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1 = nn.Conv2d(3, 4, 5, 2)
            self.conv2 = nn.Conv2d(4, 8, 5, 2)
            self.fc1 = nn.Linear(200, 16)
            self.fc2 = nn.Linear(16, 3)

        def forward(self, x):
            x = self.conv2(self.conv1(x).relu()).relu()
            return {"logits": self.fc2(self.fc1(x.view(len(x), -1)).relu()).log_softmax(1)}

    spec = depara.model_spec(LeNet(), size=32)
    rows = depara.select_layer(spec, target=make_model_spec(), probe=make_images(6)).ranking
    assert {row.layer for row in rows} == {"conv2", "fc1"}
    assert load_metadata(spec).head == "fc2"
    with pytest.raises(depara.ModelError, match="give size="):
        load_metadata(LeNet())


@pytest.mark.parametrize("prefix", [0, 1, 2, 5])
def test_tokens_pool_to_the_class_token_and_the_mean_patch(prefix):
    tokens = torch.rand(2, prefix + 49, 3)
    expected = ([tokens[:, 0]] if prefix else []) + [tokens[:, prefix:].mean(dim=1)]
    layer = Layer(name="", shape=tokens.shape[1:], layout="tokens", parameters=0, macs=0)
    assert torch.equal(pool_features(tokens, layer), torch.cat(expected, dim=1))


@pytest.mark.parametrize(("register_count", "size"), [(4, 32), (4, 48), (8, 64), (8, 80)])
def test_prefix_tokens_are_read_from_the_model(register_count, size):
    network = timm.create_model("test_vit", img_size=size, reg_tokens=register_count).eval()
    model = load_model(depara.model_spec(network))
    layer = model.metadata.layers["norm"]
    tokens = network.forward_features(torch.rand(2, 3, size, size))
    patches = tokens[:, register_count + 1 :]
    assert (layer.prefix_token_count, layer.grid_size) == (register_count + 1, size // 16)
    assert model.metadata.layers["patch_embed"].grid_size == size // 16
    assert torch.equal(pool_features(tokens, layer), torch.cat([tokens[:, 0], patches.mean(1)], 1))
    assert torch.equal(to_feature_grid(tokens, layer).flatten(2).transpose(1, 2), patches)


def test_earlier_format_versions_keep_their_prefix_tokens_and_activation():
    network = timm.create_model("test_vit", img_size=80, reg_tokens=8)
    metadata = load_model(replace(depara.model_spec(network), built_as=2)).metadata
    assert metadata.layers["norm"].prefix_token_count == 0
    spec = depara.model_spec("vit_base_patch32_clip_224.openai,size=32")
    assert infer_metadata(spec).model == "vit_base_patch32_clip_quickgelu_224.openai"
    assert infer_metadata(replace(spec, built_as=2)).model == spec.model


@pytest.mark.parametrize(
    ("name", "last_layers", "prefix_count"),
    [
        ("vit_pe_core_tiny_patch16_384.fb", ("blocks.11", "norm", "attn_pool"), 1),
        ("vit_small_patch16_dinov3.lvd1689m", ("blocks.11", "norm"), 5),
        ("hgnetv2_b0.ssld_stage2_ft_in1k", ("stages", "head.last_conv.1"), 0),
        pytest.param(
            "vit_base_patch16_siglip_224.v2_webli",
            ("blocks.11", "norm", "attn_pool"),
            0,
            marks=pytest.mark.sweep,
        ),
        pytest.param(
            "vit_base_patch32_clip_224.datacompxl",
            ("blocks.11", "norm"),
            1,
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_zoo_model_gives_timms_own_features(name, last_layers, prefix_count):
    model = load_model(depara.model_spec(name, weights="random", size=32))
    metadata = model.metadata
    assert metadata.candidates[-len(last_layers) :] == last_layers
    assert metadata.layers[last_layers[0]].prefix_token_count == prefix_count
    images = torch.rand(2, 3, 32, 32)
    layer = metadata.layers[last_layers[-1]]
    actual = pool_features(compute_layer_output(model.module, images, layer.name), layer)
    features = model.module.forward_features(images)
    if layer.layout == "tokens":
        expected = torch.cat([features[:, 0], features[:, prefix_count:].mean(dim=1)], dim=1)
    else:
        expected = model.module.forward_head(features, pre_logits=True)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("model", "path_by_alias"),
    [
        ("vgg19", {"relu4_4": "features.26", "conv1_2": "features.2", "relu7": "pre_logits"}),
        ("vgg16_bn", {"Relu5_3": "features.42", "pool1": "features.6", "fc8": "head.fc"}),
        ("torchvision:vgg11", {"relu3_2": "features.9", "fc6": "classifier.0"}),
    ],
)
def test_vgg_layers_have_their_published_names(model, path_by_alias):
    metadata = infer_metadata(depara.model_spec(model, size=32))
    assert {alias: metadata.find_layer(alias) for alias in path_by_alias} == path_by_alias
    assert all(metadata.layers[name].alias.startswith("relu") for name in metadata.candidates)


@pytest.mark.parametrize(
    ("model", "layer", "layout"),
    [
        ("resnet18,size=256", "layer1", "channels-first"),
        ("swin_tiny_patch4_window7_224,size=384", "layers.0", "channels-last"),
        ("convnext_atto,size=160", "stages.0", "channels-first"),
    ],
)
def test_layout_is_inferred_when_all_axes_are_equal(model, layer, layout):
    actual = load_metadata(model, weights="random").layers[layer]
    assert (len(set(actual.shape)), actual.layout) == (1, layout)


@pytest.mark.parametrize("variant", ["alias", "hook", "spectral norm", "pruning"])
def test_folding_skips_shared_and_hooked_modules(variant):
    net = make_network()
    block = net.blocks[0]
    if variant == "alias":
        net.stem.spare = nn.Sequential(block.conv1, block.bn1)
    elif variant == "hook":
        block.bn1.register_forward_hook(lambda *call: -call[2])
    elif variant == "spectral norm":
        nn.utils.spectral_norm(block.conv1).eval()
    else:
        prune.l1_unstructured(block.conv1, "weight", 0.5)
    spec = depara.model_spec(net, size=32)
    actual = depara.build_graph(spec, probe=make_images(4), method="cka").edges
    expected = oracle.compute_flat_features(net, "blocks.1", make_images(4))
    assert sorted(actual.diagonal()) == pytest.approx(sorted((expected**2).sum(axis=1)), rel=1e-4)


def test_non_square_outputs_are_channels_first():
    net = nn.Sequential(nn.Conv2d(3, 7, 3, (2, 1)), nn.ReLU(), nn.Flatten(2), nn.Conv1d(7, 5, 3))
    assert {layer.layout for layer in load_metadata(net, size=32).layers.values()} == {
        "channels-first"
    }


def test_layers_are_found_under_a_global_skip_connection():
    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()) for _ in "abc"))

        def forward(self, x):
            return x - self.net(x)

    assert load_metadata(Denoiser(), size=16).candidates == ("net.0", "net.1", "net.2")
