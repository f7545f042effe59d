"""Read files that list images without labels."""

from pathlib import Path

from depara_probes.dataset import ImageRecord
from depara_probes.discovery import File, ImageLocator
from depara_probes.paths import is_image_name
from depara_probes.tables import (
    LOOKAHEAD_ROWS,
    MAX_INVALID_FRACTION,
    infer_file_split,
    is_table,
    list_numbered_lines,
    read_image_table,
    read_text,
    split_path_line,
)


def read_image_list(file: Path, origin: str, root: Path) -> list[ImageRecord]:
    """Read the distinct images of a list file, or of a table's path column.

    Args:
        origin: The file's display name in error messages.
        root: The base directory of relative paths.
    """
    locator = ImageLocator(root, infer_file_split(file))
    if is_table(file):
        table = read_image_table(file, origin, locator)
        lines = [(row.line, row.get_cell(table.key_column)) for row in table.rows]
    else:
        numbered_lines = list_numbered_lines(read_text(file, origin))
        # Windows quotes the paths that it copies.
        lines = [(number, line.strip('"')) for number, line in numbered_lines]
        first_lines = [line for _, line in lines[:LOOKAHEAD_ROWS]]
        if not any(is_image_name(line) or locator.find_exact(line) for line in first_lines):
            lines = [(number, split_path_line(line)[0]) for number, line in lines if line]
        locator.configure_search(line for _, line in lines[:LOOKAHEAD_ROWS])
    missing = {reference for _, reference in lines if reference and not locator.find(reference)}
    skipped = missing if len(missing) <= MAX_INVALID_FRACTION * len(lines) else set()
    files = (  # decoding reports a missing file as unreadable
        File(reference, str(root / reference))
        if reference in skipped
        else locator.locate(reference, f"{origin}, line {line_number}")
        for line_number, reference in lines
    )
    return [ImageRecord(*image) for image in dict.fromkeys(files)]


def read_listed_paths(file: Path, origin: str) -> list[str]:
    """Return the unresolved path or id at the start of each line of a list file."""
    lines = [line for _, line in list_numbered_lines(read_text(file, origin))]
    return [
        words[0] if is_image_name((words := split_path_line(line))[0]) else line for line in lines
    ]
