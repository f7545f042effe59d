"""Format the command lines that reports suggest after a fit.

A command is empty if the model or the data is an in-memory object.
"""

from dataclasses import replace
from pathlib import Path

from depara.core.arguments import format_command_line
from depara.core.model_spec import ModelSpec, model_spec
from depara.options.base import format_flags
from depara.options.training import ClassifierOptions
from depara_probes import format_pixel_range


def format_evaluate_command(options: ClassifierOptions) -> str:
    """Format the ``evaluate`` command that tests the saved classifier on held-out images."""
    spec = model_spec(options.model)
    data = options.data if options.test is None else options.test
    if spec.source == "module" or not isinstance(data, str | Path):
        return ""
    arguments = {
        "data": data,
        **options.get_label_options(),
        "model": spec if spec.is_user_code else None,
    }
    report_path = Path(options.out, "evaluation.json")
    return format_command_line(
        ["depara", "evaluate", str(options.out), *format_flags(**arguments, json=report_path)]
    )


def format_train_command(options: ClassifierOptions) -> str:
    """Format the ``train`` command for the same model and data, with ``-tuned`` after ``--out``."""
    spec = model_spec(options.model)
    sources = options.data, "" if options.test is None else options.test
    if spec.source == "module" or not all(isinstance(source, str | Path) for source in sources):
        return ""
    output_directory = Path(options.out)
    pixel_range = options.parsed_pixel_range
    arguments = format_flags(
        model=spec,
        data=options.data,
        test=options.test,
        task=options.task,
        **options.get_label_options(),
        fit=options.fit,
        pixel_range=pixel_range and format_pixel_range(pixel_range),
        out=output_directory.parent / f"{output_directory.name}-tuned",
    )
    return format_command_line(["depara", "train", *arguments])


def format_classifier_name(
    directory: str | Path, backbone: ModelSpec | None, *, is_trained: bool
) -> str:
    """Format the model name by which ``export`` loads a saved classifier.

    Args:
        directory: The classifier's directory.
        backbone: Overrides the stored backbone, with a moved checkpoint or with ``py:`` code,
            which a directory never executes.
        is_trained: Whether it holds a trained network, whose plain name means its backbone.
    """
    layer = "head" if is_trained else None
    if backbone and backbone.source == "py":
        spec = backbone.strip_layer_and_name()
        return str(replace(spec, weights=str(directory), key=None, layer=layer))
    if is_trained:
        return f"{directory},layer=head"
    if backbone and backbone.checkpoint and not backbone.is_user_code:
        return f"{directory},weights={backbone.weights}"
    return str(directory)
