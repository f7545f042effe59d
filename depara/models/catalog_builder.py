"""Build the catalog from timm's registry, without downloading weights.

``python -m depara.models.catalog_builder RESULTS`` rewrites the bundled catalog for the installed
timm. RESULTS is the file ``results/results-imagenet.csv`` of timm's repository. Only models that
the catalog lacks are measured, so an interrupted run resumes.
"""

import csv
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import timm
import torch
from timm.models import get_pretrained_cfg
from torch.utils.flop_counter import FlopCounterMode

from depara.models.catalog import (
    CATALOG_DIRECTORY,
    Catalog,
    PretrainedModel,
    format_catalog_csv,
    format_hub_file,
    get_architecture,
    get_catalog_path,
    load_bundled_catalog,
)

_DATASET_PATTERN = re.compile(
    r"in\d+k|inw21k|laion\w*?|lvd\d+m|sat493m|webli|jft|ig1b|yfcc\d+m|datacomp\w+?|dfn\w*?\db"
    r"|merged\db|m\d\dm|sa1b|cc\d+m|openai|metaclip2?|seer|swag"
)
# The registry gives the license of GC ViT's code. Its source file gives that of the weights.
_LICENSE_OVERRIDES = {"gcvit": "cc-by-nc-sa-4.0"}


def iter_registry_models(known_models: Catalog) -> Iterator[PretrainedModel]:
    """Yield every pretrained model that can be built, reusing measurements in ``known_models``."""
    names = sorted(
        timm.list_pretrained(), key=lambda n: (get_architecture(n), not _has_default_tag(n))
    )
    for name in names:
        config = get_pretrained_cfg(name)
        assert config
        size = config.input_size[-1]
        previous = known_models.get(name)
        is_known = previous and previous.size == size
        measurements = (
            previous.model_dump()
            if previous and is_known
            else _measure_model(name, config.input_size)
        )
        hub_file = format_hub_file(config.hf_hub_id or "", config.hf_hub_filename)
        is_default_file = not config.hf_hub_id or hub_file == f"timm/{name}/model.safetensors"
        tag_parts = name.partition(".")[2].split("_")
        registry_fields = {
            "name": name,
            "size": size,
            "pretraining": " ".join(filter(_DATASET_PATTERN.fullmatch, dict.fromkeys(tag_parts)))
            or None,
            "license": _LICENSE_OVERRIDES.get(name.partition("_")[0], config.license),
            "hub_file": None if is_default_file else hub_file,
            "url": None if config.hf_hub_id else config.url,
        }
        if measurements:
            yield PretrainedModel.model_validate(measurements | registry_fields)


def _has_default_tag(name: str) -> bool:
    default = get_pretrained_cfg(get_architecture(name))
    return bool(default) and name.endswith(f".{default and default.tag}")


def _measure_model(name: str, input_size: tuple[int, int, int]) -> dict[str, object]:
    """Count parameters, MACs and bytes, or return an empty dict if the model cannot run.

    The meta device, which allocates and computes nothing, is tried before the CPU.
    """
    for device in ("meta", "cpu"):
        with suppress(Exception), torch.device(device), torch.random.fork_rng(devices=[]):
            model = timm.create_model(name).eval().requires_grad_(False)
            with FlopCounterMode(display=False) as flops:
                model(torch.zeros(1, *input_size))
            # Products of two activations, in a model with one grid of tokens, are its attention.
            matmul_flops = flops.get_flop_counts()["Global"].get(torch.ops.aten.bmm, 0)
            return {
                "attention_macs": matmul_flops // 2 * hasattr(model, "num_prefix_tokens"),
                "parameters": sum(weight.numel() for weight in model.parameters()),
                "macs": flops.get_total_flops() // 2,
                "download_bytes": sum(tensor.nbytes for tensor in model.state_dict().values()),
            }
    return {}


def _rewrite_catalog(results_path: Path) -> None:
    rows = csv.DictReader(results_path.read_text(encoding="utf-8").splitlines())
    top1 = {(row["model"], int(row["img_size"])): float(row["top1"]) for row in rows}
    models = dict(load_bundled_catalog())
    try:
        updated_models = {}
        for model in iter_registry_models(models):
            published = {"imagenet_top1": top1.get((model.name, model.size))}
            models[model.name] = updated_models[model.name] = model.model_copy(update=published)
        models = updated_models
    finally:
        for old_path in CATALOG_DIRECTORY.glob(get_catalog_path("*").name):
            old_path.unlink()
        version = timm.__version__ if models is updated_models else "unfinished"
        get_catalog_path(version).write_text(format_catalog_csv(models.values()), encoding="utf-8")


if __name__ == "__main__":
    _rewrite_catalog(Path(sys.argv[1]))
