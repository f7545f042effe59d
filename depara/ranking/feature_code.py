"""Generate the timm or transformers code that reproduces a row's features without depara."""

from depara.core.model_metadata import LibraryCall, count_prefix_tokens
from depara.ranking.records import Ranking, Row
from depara_probes import BACKGROUND, PixelRange, get_range_bounds
from depara_probes.bit_depth import should_rescale_8_bit

_CODE_TEMPLATE = """\
{imports}
import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import normalize, to_tensor

model = {loading}.eval()


def read_image(path):
    image = ImageOps.exif_transpose(Image.open(path))
{scaling}
    background = Image.new("RGBA", image.size, {background})
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def pool(output):
    x = output if torch.is_tensor(output) else output[0]
    return {pooling}


@torch.no_grad()
def features(path):
    image = read_image(path)
    image = {resizing}
    batch = normalize(to_tensor(image), {mean}, {std})[None]
    outputs = []
    layer = model.get_submodule({layer!r})
    with layer.register_forward_hook(lambda _, __, output: outputs.append(pool(output))):
        {forward}
    return outputs[0][0]
"""
_NOMINAL_SCALING = """\
    if image.mode[0] in "IF":  # 16-bit or floating-point, which convert() would clip
        values = np.asarray(image) * (255 if image.mode == "F" else 255 / 65535)
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))"""
_DEEP_SCALING = """\
    values = imagecodecs.imread(path)  # Pillow would reduce 16-bit color to 8 bits
    if values.dtype != np.uint8:
        values = (values - {black}) * {factor}
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))"""
_SHALLOW_SCALING = """\
    values = np.array(image if image.mode[0] in "IF" else image.convert("RGBA"), float)
    colors = values[..., :3] if values.ndim == 3 else values
    colors[:] = (colors - {black}) * {factor}
    image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))"""


def generate_feature_code(report: Ranking, row: Row) -> str:
    """Generate code for ``row``'s features, or "" if its library cannot load it as depara does."""
    info = report.models[row.model]
    settings = report.settings
    if not (info.call and row.layout):
        return ""
    call = info.call
    square = (info.preprocessing.size,) * 2
    longer = "(max(image.size),) * 2"
    resize_expressions = {
        "crop": f"ImageOps.fit(image, {square})",
        "pad": f"ImageOps.pad(image, {longer}, color={BACKGROUND}).resize({square})",
        "stretch": f"image.resize({square})",
    }
    scaling = _format_scaling(settings.pixel_range)
    libraries = ["imagecodecs"] if "imagecodecs" in scaling else []
    libraries.append("transformers" if call.model_class else "timm")
    module = f"model.get_submodule({call.part!r})" if call.part else "model"
    keyword = ", interpolate_pos_encoding=True" if call.interpolates_positions else ""
    return _CODE_TEMPLATE.format(
        imports="\n".join(f"import {library}" for library in libraries),
        loading=_format_load_expression(call),
        scaling=scaling,
        background=BACKGROUND,
        resizing=resize_expressions[settings.fit],
        mean=info.preprocessing.mean,
        std=info.preprocessing.std,
        layer=row.layer,
        forward=f"{module}(batch{keyword})",
        pooling=_format_pool_expression(row),
    )


def _format_scaling(pixel_range: PixelRange | None) -> str:
    """Return the statements that scale ``image`` to 8 bits, as decoding does."""
    if pixel_range is None:
        return _NOMINAL_SCALING
    black, white = get_range_bounds(pixel_range)
    template = _SHALLOW_SCALING if should_rescale_8_bit(pixel_range) else _DEEP_SCALING
    return template.format(black=float(black), factor=255 / (white - black))


def _format_load_expression(call: LibraryCall) -> str:
    if call.model_class:
        return f"transformers.{call.model_class}.from_pretrained({call.arguments}).float()"
    return f"timm.create_model({call.arguments}, pretrained=True)"


def _format_pool_expression(row: Row) -> str:
    """Return the expression that pools the layer's output ``x`` as feature extraction does."""
    if row.layout == "vector":
        return "x.reshape(len(x), -1).clone()"
    if row.layout == "channels-first":
        return "x.flatten(2).mean(2)"
    prefix_count = row.prefix_tokens
    if prefix_count is None and row.layout == "tokens":
        prefix_count = count_prefix_tokens(row.shape[0])
    if prefix_count:
        return f"torch.cat([x[:, 0], x[:, {prefix_count}:].mean(1)], dim=1)"
    return "x.flatten(1, -2).mean(1)"
