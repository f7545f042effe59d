"""Every migration of a stored manifest to the current schema.

A field that a version added has a default that describes older files, and needs no migration. This
module covers the fields whose value for older files differs from the value for new ones.
"""

from typing import Any


def migrate_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed ``depara.json`` with the fields that its format version left implicit.

    ``format_version`` keeps the stored value.
    """
    implicit_fields = {}
    if content.get("format_version") in (1, 2, 3) and content.get("kind") == "few-shot":
        implicit_fields["pooling"] = "mean"
    return implicit_fields | content
