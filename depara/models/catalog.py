"""The bundled catalog of timm's pretrained models, and its CSV format."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Self

from depara.core.model_spec import ModelSpec
from depara.core.records import Record

CATALOG_DIRECTORY = Path(__file__).parent
SAFETENSORS_FILENAMES = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}
"""For each of timm's pickle filenames, the safetensors file that it prefers."""
_NONCOMMERCIAL_PATTERN = re.compile(r"-nc-|non-?commercial|^apple-amlr$|^seer-license$")


class PretrainedModel(Record):
    """A set of weights in timm's registry."""

    name: str
    parameters: int
    """The parameter count of the whole model, including its head."""
    macs: int
    """Multiply-accumulates for one image of ``size`` pixels."""
    attention_macs: int
    """The part of ``macs`` that grows with the square of the image area."""
    size: int
    pretraining: str | None = None
    """The datasets in the weight tag, in training order."""
    license: str | None = None
    download_bytes: int
    """The size of the weights in float32."""
    imagenet_top1: float | None = None
    """The published ImageNet top-1 accuracy at ``size``, in percent."""
    hub_file: str | None = None
    """``owner/repository/file``, where that is not ``timm/NAME/model.safetensors``."""
    url: str | None = None
    """The address of weights that are not on the Hugging Face Hub."""

    def scale_to_size(self, size: int | None) -> Self:
        """Return the entry for input ``size``, with scaled MACs. None keeps the current size."""
        if size is None or size == self.size:
            return self
        area_ratio = (size / self.size) ** 2
        attention_macs = round(self.attention_macs * area_ratio**2)
        macs = round((self.macs - self.attention_macs) * area_ratio) + attention_macs
        scaled = {
            "size": size,
            "macs": macs,
            "attention_macs": attention_macs,
            "imagenet_top1": None,
        }
        return self.model_copy(update=scaled)


type Catalog = Mapping[str, PretrainedModel]
"""Pretrained models by name. Each architecture's default weights come first."""


def get_catalog_path(timm_version: str) -> Path:
    """Return the path of the bundled catalog for ``timm_version``. The file may not exist."""
    return CATALOG_DIRECTORY / f"timm-{timm_version}.csv"


@cache
def load_bundled_catalog() -> Catalog:
    """Load the bundled catalog, which may describe another timm release than the installed one."""
    return parse_catalog_csv(
        max(CATALOG_DIRECTORY.glob(get_catalog_path("*").name)).read_text(encoding="utf-8")
    )


def parse_catalog_csv(text: str) -> Catalog:
    """Parse a catalog. An empty cell means that the value is unknown."""
    rows = (
        {key: cell or None for key, cell in row.items()}
        for row in csv.DictReader(text.splitlines())
    )
    return {model.name: model for model in map(PretrainedModel.model_validate, rows)}


def format_catalog_csv(models: Iterable[PretrainedModel]) -> str:
    """Format ``models`` as the CSV text that :func:`parse_catalog_csv` reads."""
    text = io.StringIO()
    writer = csv.DictWriter(text, PretrainedModel.model_fields, lineterminator="\n")
    writer.writeheader()
    writer.writerows(model.model_dump() for model in models)
    return text.getvalue()


def format_hub_file(repository: str, filename: str | None) -> str:
    """Format a timm config's hub fields as ``owner/repository/file``, preferring safetensors."""
    filename = filename or "pytorch_model.bin"
    return f"{repository}/{SAFETENSORS_FILENAMES.get(filename, filename)}"


def get_architecture(name: str) -> str:
    """Return a timm model name without its weight tag."""
    return name.partition(".")[0]


def find_catalog_entry(spec: ModelSpec, catalog: Catalog) -> PretrainedModel | None:
    """Find the entry for a timm ``spec``. A name without a tag resolves to the default weights."""
    if spec.source != "timm":
        return None
    name = spec.model.lower()
    tagged = (model for model in catalog.values() if model.name.startswith(f"{name}."))
    return catalog.get(name) or next(tagged, None)


def get_licenses(specs: Mapping[str, ModelSpec], catalog: Catalog) -> dict[str, str]:
    """Map the keys of ``specs`` to licenses, for the models with timm's pretrained weights."""
    models = {
        key: find_catalog_entry(spec, catalog) for key, spec in specs.items() if not spec.weights
    }
    return {key: model.license for key, model in models.items() if model and model.license}


def is_noncommercial(license: str | None) -> bool:
    """Return whether ``license``, a timm license name, is known to forbid commercial use."""
    return bool(license and _NONCOMMERCIAL_PATTERN.search(license))
