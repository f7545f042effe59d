"""The generated code that reproduces a ranking row's features without depara."""

import html

import imagecodecs
import numpy as np
import pytest
import timm
import transformers

import depara
from depara.core.model_spec import parse_spec
from depara.engine.pipeline import open_engine
from depara.engine.requests import ImageBatch, Job, Pooled
from depara.options.common import RuntimeOptions
from depara_probes import list_images, sample_images
from tests.factories import RESNET, make_classification_pairs, make_images


def assert_code_reproduces_features(model, image, path, **options):
    """Assert that each row's code gives the features that the ranking extracts."""
    report = depara.select_layer(model, target_data=make_classification_pairs(4), **options)
    imagecodecs.imwrite(path, np.ascontiguousarray(image))
    request = Pooled(
        ImageBatch.from_sample(
            sample_images(list_images(path), 1, resize_config=report.settings.resize_config)
        )
    )
    with open_engine(RuntimeOptions(), cache=False) as engine:
        layers = tuple(row.layer for row in report.ranking)
        expected = engine.extract_required(Job(parse_spec(model), layers, (request,))).values[
            request
        ]
    for row in report.ranking:
        code = report.to_code(row)
        namespace = {}
        assert "depara" not in code.replace(str(path.parent), "")
        exec(code, namespace)
        error = np.linalg.norm(namespace["features"](path).numpy() - expected[row.layer][0])
        assert error < 0.02 * np.linalg.norm(expected[row.layer][0]), row.layer
    return report


@pytest.mark.parametrize(
    ("architecture", "fit", "layers"),
    [
        ("test_resnet", "crop", ["bn1", "layer2", "global_pool"]),
        ("test_convnext", "pad", ["stages.0.blocks.0.mlp"]),
        ("test_vit", "stretch", ["patch_embed", "blocks.1"]),
    ],
)
def test_code_reproduces_timm_features(architecture, fit, layers, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model(architecture), tmp_path, safe_serialization=True)
    landscape_image = make_images(1, size=96)[0][:64]
    report = assert_code_reproduces_features(
        f"hf:{tmp_path},size=48", landscape_image, tmp_path / "x.png", fit=fit, layers=layers
    )
    page = html.unescape(report.to_html())
    assert report.to_code().partition("def pool")[2] in page
    assert str(tmp_path) not in page


def test_code_reproduces_transformers_features_on_12_bit_images(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, image_size=32, patch_size=8)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    grayscale_image = make_images(1, size=48)[0][..., 0].astype(np.uint16) * 16
    model = f"hf:{tmp_path},size=48,mean=0.5,std=0.5"
    assert_code_reproduces_features(model, grayscale_image, tmp_path / "x.png", pixel_range=4095)


@pytest.mark.parametrize(
    ("image_type", "pixel_range"),
    [("rgba", None), ("rgba", 127), ("gray16", None), ("rgb16", 4095)],
)
def test_code_decodes_transparent_and_deep_images_as_depara_does(image_type, pixel_range, tmp_path):
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    color, other = make_images(2, size=48)
    images = {
        "rgba": np.dstack([color, other[..., 0]]),
        "gray16": color[..., 0].astype(np.uint16) * 257,
        "rgb16": color.astype(np.uint16) * 16,
    }
    assert_code_reproduces_features(
        f"hf:{tmp_path},size=48",
        images[image_type],
        tmp_path / "x.png",
        pixel_range=pixel_range,
        layers=["bn1"],
    )


@pytest.mark.download
@pytest.mark.parametrize(
    "model",
    [
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k,size=64,layer=blocks.3",
        pytest.param(
            "vit_small_patch14_dinov2.lvd142m,size=56,layer=norm", marks=pytest.mark.sweep
        ),
        pytest.param("hf:timm/resnet18.a1_in1k,size=64", marks=pytest.mark.sweep),
        pytest.param("hf:facebook/detr-resnet-50,size=64", marks=pytest.mark.sweep),
    ],
)
def test_code_reproduces_features_of_published_weights(model, tmp_path):
    assert_code_reproduces_features(model, make_images(1, size=96)[0], tmp_path / "x.png")


def test_no_code_is_generated_for_random_weights():
    report = depara.rank_models([RESNET], target_data=make_classification_pairs(4))
    assert "In your own code" not in report.to_html()
    with pytest.raises(depara.UsageError, match="load_encoder"):
        report.to_code()
