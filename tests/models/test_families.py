"""Architecture families with random weights. CI runs a few; `make sweep` runs the rest."""

import math

import pytest
import torch

import depara
from depara.models.hooks import pool_features
from depara.models.loading import load_model
from tests.factories import make_images

CI_MODELS = [
    "convnext_atto,size=64",
    "deit_tiny_distilled_patch16_224,size=64",
    "efficientnet_lite0,size=64",
    "regnety_002,size=64",
]
SWEEP_MODELS = """
    swin_tiny_patch4_window7_224,size=112
    beit_base_patch16_224,size=64 cait_xxs24_224,size=64 coatnet_nano_rw_224 convit_tiny,size=64
    convmixer_768_32,size=56 cspresnet50,size=64 davit_tiny,size=64 densenet121,size=64
    dla34,size=64 dpn68,size=64 edgenext_xx_small,size=64 efficientformer_l1
    efficientvit_b0,size=64 eva02_tiny_patch14_224,size=56 fastvit_t8,size=64
    focalnet_tiny_srf,size=64 ghostnet_100,size=64 hrnet_w18_small,size=64 inception_v3,size=96
    levit_128s maxvit_pico_rw_256,size=128 mixer_s32_224 mobilenetv2_050,size=64
    mobilenetv4_conv_small,size=64 mobilevit_xxs,size=64 nf_resnet26,size=64 pit_ti_224
    poolformer_s12,size=64 pvt_v2_b0,size=64 repvgg_a0,size=64 res2net50_26w_4s,size=64
    resmlp_12_224 resnest14d,size=64 resnetv2_50x1_bit,size=64 rexnet_100,size=64
    tf_efficientnetv2_b0,size=64 tiny_vit_5m_224 twins_pcpvt_small,size=64
    vit_small_patch14_reg4_dinov2,size=98 xception41,size=64 xcit_nano_12_p16_224,size=64
    torchvision:alexnet,size=96 torchvision:googlenet,size=64 torchvision:shufflenet_v2_x0_5,size=64
    torchvision:squeezenet1_1,size=64 torchvision:swin_t,size=64
"""


@pytest.mark.parametrize(
    "name",
    [*CI_MODELS, *(pytest.param(name, marks=pytest.mark.sweep) for name in SWEEP_MODELS.split())],
)
def test_family_has_valid_layers_and_full_self_similarity(name):
    spec = depara.model_spec(name, weights="random")
    model = load_model(spec)
    layers = [model.metadata.layers[layer] for layer in model.metadata.candidates]
    assert 4 <= len(layers) <= 24
    assert [layer.macs for layer in layers] == sorted(layer.macs for layer in layers)
    # Only the head may follow the last layer. SqueezeNet's runs before the pooling.
    head_macs = 1000 * math.prod(layers[-1].shape[: None if "squeezenet" in name else 1])
    assert layers[-1].macs + head_macs > 0.9 * max(
        layer.macs for layer in model.metadata.layers.values()
    )

    # Pooling over a wrong axis would leave a width that no weight in the model has.
    widths = {len(weight) for weight in model.module.parameters() if weight.ndim}
    for layer in layers:
        width = pool_features(torch.zeros(1, *layer.shape), layer).shape[1]
        assert {width, width / 2} & widths or width > max(layer.shape[1:]), layer

    options = {"target": spec, "probe": make_images(6), "node_images": 2, "cache": False}
    rows = depara.select_layer(spec, **options).ranking
    assert all(math.isfinite(row.score) for row in rows)
    target_row = next(row for row in rows if row.layer == layers[-1].name)
    assert target_row.node == pytest.approx(1, abs=1e-3)
    assert target_row.edge > 0.9  # each image's edges come from a readout fitted without it
