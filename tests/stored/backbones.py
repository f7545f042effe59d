"""Small backbones that version 1 constructs differently from later versions.

Their weights come from NumPy's generator, so that they need not be stored.
"""

import numpy as np
import timm
import torch

SIZE = {"height": 32, "width": 32}
TINY = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


def fill_weights(model):
    rng = np.random.RandomState(0)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            std = (
                3
                if "attention_biases" in key
                else tensor[0].numel() ** -0.5
                if tensor.ndim > 1
                else 0.05
            )
            is_scale = tensor.ndim == 1 and key.endswith(("weight", "running_var"))
            tensor.copy_(torch.tensor(rng.normal(is_scale, std, tuple(tensor.shape))))
    return model


def write_backbone(name):
    """Write the backbone ``name`` into the working directory, and return its model name."""
    if name == "levit":
        torch.save(
            fill_weights(timm.create_model("levit_128s", img_size=32)).state_dict(), "levit.pt"
        )
        return "levit_128s,weights=levit.pt,size=32"
    import transformers as tf

    processor = tf.ViTImageProcessor(size=SIZE)
    if name == "mobilevit":
        config = tf.MobileViTConfig(
            image_size=32, hidden_sizes=[4] * 3, neck_hidden_sizes=[4] * 7, num_attention_heads=1
        )
        model = tf.MobileViTForImageClassification(config)
        processor = tf.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    elif name == "siglip":
        text = TINY | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        config = tf.SiglipConfig(
            vision_config=TINY | {"image_size": 32, "patch_size": 8}, text_config=text
        )
        model = tf.SiglipForImageClassification(config)
    else:
        stages = ["stage1", "stage2", "stage3", "stage4"]
        backbone = tf.ResNetConfig(
            embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=stages
        )
        decoder = tf.DetrConfig(
            d_model=32,
            decoder_layers=1,
            decoder_ffn_dim=8,
            decoder_attention_heads=2,
            num_queries=4,
            backbone_config=backbone,
        )
        config = tf.MaskFormerConfig(
            backbone_config=backbone,
            decoder_config=decoder,
            fpn_feature_size=32,
            mask_feature_size=32,
        )
        model = tf.MaskFormerForInstanceSegmentation(config)
    fill_weights(model).save_pretrained(name)
    processor.save_pretrained(name)
    return f"hf:./{name},mean=0.5,std=0.5,size=32"
