"""Render a view as HTML: a notebook fragment, or a self-contained page."""

from collections.abc import Callable, Iterable, Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from depara.reports.view import Plot, View, escape_control_characters


def _escape_value(value: object) -> object:
    return (
        escape_control_characters(value)
        if isinstance(value, str) and not isinstance(value, Markup)
        else value
    )


_TEMPLATES = Environment(
    loader=PackageLoader("depara.reports"),
    autoescape=True,
    finalize=_escape_value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render_fragment(view: View) -> str:
    """Render ``view`` as unstyled HTML, which inherits the notebook's style."""
    return _TEMPLATES.get_template("fragment.html").render(view=view)


def render_page(
    view: View,
    build_plots: Callable[[], Iterable[Plot]],
    versions: Mapping[str, str],
    gallery: object = None,
) -> str:
    """Render a self-contained page without scripts or external resources.

    Args:
        view: The report's text and tables.
        build_plots: Builds the plots. It is called with depara's matplotlib style active.
        versions: Library versions, for the footer.
        gallery: The image gallery, whose ``template`` attribute names its Jinja template.
    """
    from depara.reports.plotting import use_plot_style  # matplotlib is slow to load

    with use_plot_style():
        plots = list(build_plots())
    return _TEMPLATES.get_template("page.html").render(
        view=view, plots=plots, gallery=gallery, versions=versions
    )
