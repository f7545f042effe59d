"""Windows-specific behavior, with the standard library's platform functions mocked."""

import errno
import ntpath

import pytest

import depara
from depara.core.arguments import format_command_line
from depara.storage.directories import format_stored_model_name
from tests.factories import RESNET, make_classification_pairs, make_images, write_images


@pytest.mark.parametrize(
    ("platform", "argument", "expected"),
    [
        ("linux", "my data", "'my data'"),
        ("win32", "my data", '"my data"'),
        ("win32", r"C:\data\train", r"C:\data\train"),
        ("win32", "R&D", '"R&D"'),
        ("win32", "resnet18,layer=layer3", '"resnet18,layer=layer3"'),
        ("win32", "my data\\", r'"my data\\"'),
        ("win32", "%PATH%", '""^%"PATH"^%""'),
        ("win32", "", '""'),
    ],
)
def test_a_command_is_quoted_for_the_platform(monkeypatch, platform, argument, expected):
    monkeypatch.setattr("sys.platform", platform)
    assert format_command_line(["depara", argument]) == f"depara {expected}"


def test_checkpoint_on_another_drive_keeps_its_absolute_path(monkeypatch, tmp_path):
    spec = depara.model_spec("resnet18", weights=tmp_path / "best.pt")
    monkeypatch.setattr("os.path.relpath", lambda a, b: ntpath.relpath(f"D:{a}", f"C:{b}"))
    assert (
        format_stored_model_name(spec, tmp_path / "out")
        == f"resnet18,weights={tmp_path / 'best.pt'}"
    )


def test_predictions_are_kept_if_the_old_file_is_locked(cli, monkeypatch, tmp_path):
    def raise_permission_error(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    depara.few_shot(RESNET, make_classification_pairs(4), tmp_path / "fitted")
    write_images(tmp_path / "new", make_images(3))
    (tmp_path / "labels.csv").write_text("old")
    monkeypatch.setattr("pathlib.Path.replace", raise_permission_error)
    result = cli("predict", "fitted", "new", "--csv", "labels.csv", "--overwrite", code=1)
    (fallback_path,) = tmp_path.glob("labels-*.csv")
    assert fallback_path.name in result.stderr
    assert (len(fallback_path.read_text().splitlines()), (tmp_path / "labels.csv").read_text()) == (
        4,
        "old",
    )
