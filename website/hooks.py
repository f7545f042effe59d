"""Make the site a copy of the repository's layout, so that the same relative links work in both."""

import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from website.reference import render_api_reference, render_command_reference

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # MkDocs loads this file by its path

INDEX = "docs/README.md"
PUBLISHED = (
    "*.md",
    "docs/**/*.*",
    "examples/*.py",
    "website/*.css",
    "depara/reports/schema.json",
    "probes/depara_probes/photos/CREDITS.md",
    "probes/depara_probes/photos/credits.csv",
)
GENERATED = {"docs/commands.md": render_command_reference, "docs/api.md": render_api_reference}


def on_config(config: MkDocsConfig) -> None:
    """Take the navigation from the index: its headings, and the links that start its rows."""
    sections = re.split(r"^## ", (ROOT / INDEX).read_text(encoding="utf-8"), flags=re.MULTILINE)
    config.nav = [{"Overview": "README.md"}, {"Contents": INDEX}]
    for section in sections[1:]:
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\)", section, flags=re.MULTILINE)
        pages = [{title: _resolve_link(link)} for title, link in rows]
        config.nav.append({section.partition("\n")[0]: pages})


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Keep the theme's files, and add ours at their places in the repository."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path for pattern in PUBLISHED for path in ROOT.glob(pattern))
    names = (path.relative_to(ROOT).as_posix() for path in paths)
    ours = [File(name, str(ROOT), config.site_dir, config.use_directory_urls) for name in names]
    return Files([*theme, *ours])


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """In the repository a reference is only its introduction."""
    reference = GENERATED.get(page.file.src_uri)
    return f"{markdown}\n\n{reference()}" if reference else markdown


def _resolve_link(link: str) -> str:
    return (ROOT / INDEX).parent.joinpath(link).resolve().relative_to(ROOT.resolve()).as_posix()
