"""Held-out metrics are at chance level when the labels carry no signal."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import depara
from depara.tasks import Classification
from depara.tasks.evaluation import decode_out_of_fold
from depara.tasks.labels import Labels
from tests.factories import (
    make_classification_pairs,
    make_images,
    make_model_spec,
    make_network,
    write_classes,
    write_images,
)

MODEL = make_model_spec(0)
OTHER = make_model_spec(1)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_shuffled_pairs(per_class, seed=0):
    """Generate separable images with randomly permuted labels."""
    images, labels = zip(*make_classification_pairs(per_class, 4, seed), strict=True)
    return list(zip(images, np.random.default_rng(seed).permutation(labels), strict=True))


def reencode_jpeg(image, quality=70):
    file = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


def make_near_duplicates(count):
    """Generate each image as original, mirrored and darkened, with one arbitrary label of four."""
    pairs = []
    for index, pixels in enumerate(make_images(count, size=64)):
        image = Image.fromarray(pixels)
        versions = image, ImageOps.mirror(image), ImageEnhance.Brightness(image).enhance(0.9)
        pairs += [(reencode_jpeg(version, 90), f"c{index % 4}") for version in versions]
    return pairs


def get_mean_verified_accuracy(data, mode):
    ranking = depara.rank_models([MODEL, OTHER], target_data=data, images=12, layers="last")
    epochs = None if mode == "linear" else 6
    report = depara.verify(ranking, data, mode=mode, epochs=epochs, models=[MODEL, OTHER])
    return np.mean([row.accuracy for row in report.rows])


ACCURACY_BY_COMMAND = {
    "rank-models": lambda data: (
        depara.rank_models([MODEL, OTHER], target_data=data).ranking[0].accuracy
    ),
    "few-shot": lambda data: depara.few_shot(MODEL, data, "run").accuracy,
    "few-shot capm": lambda data: depara.few_shot(MODEL, data, "run", method="capm").accuracy,
    "train": lambda data: depara.train(MODEL, data, "run", epochs=12, lr=0.01).accuracy,
    "verify": lambda data: get_mean_verified_accuracy(data, "linear"),
    "verify freeze": lambda data: get_mean_verified_accuracy(data, "freeze"),
    "verify finetune": lambda data: get_mean_verified_accuracy(data, "finetune"),
}


@pytest.mark.parametrize("command", ACCURACY_BY_COMMAND)
def test_shuffled_labels_give_chance(command):
    assert ACCURACY_BY_COMMAND[command](make_shuffled_pairs(60)) == pytest.approx(0.25, abs=0.15)


@pytest.mark.parametrize("command", ["rank-models", "few-shot", "train", "verify"])
def test_near_duplicates_do_not_leak_across_folds(command):
    assert ACCURACY_BY_COMMAND[command](make_near_duplicates(60)) < 0.45


@pytest.mark.parametrize("function", [depara.few_shot, depara.train])
def test_reencoded_training_images_are_excluded_from_the_test_set(function):
    data = make_classification_pairs(6)
    new_pairs = make_classification_pairs(2, seed=1)
    duplicates = [(reencode_jpeg(image, 90), label) for image, label in data]
    report = function(MODEL, data, "run", test=duplicates + new_pairs)
    assert (report.tested, len(report.skipped)) == (6, 18)


def test_report_summarizes_the_dataset():
    write_images(Path(), [image for image, _ in make_near_duplicates(8)])
    rows = (f"{i:03}.png,c{i // 3 % 2},{'test' if i > 17 else 'train'},{i}" for i in range(24))
    Path("table.csv").write_text("\n".join(["file,kind,subset,note", *rows]))
    options = {"label_column": "kind"}
    for report in (
        depara.select_layer(MODEL, target_data="table.csv", **options),
        depara.few_shot(MODEL, "table.csv", "a", **options),
        depara.train(MODEL, "table.csv", "b", epochs=1, **options),
    ):
        for fact in (
            "c0 (12), c1 (12)",
            "train (18), test (6)",
            "label from kind",
            "Not used: note",
        ):
            assert fact in str(report)
        assert report.data.copies == 18


def test_verify_excludes_the_rankings_groups():
    write_images(Path(), make_images(80))
    rows = (f"{i:03}.png,c{i // 4 % 2},{i // 4}" for i in range(80))
    Path("table.csv").write_text("\n".join(["path,label,litter", *rows]))
    ranking = depara.select_layer(MODEL, target_data="table.csv", group_column="litter", images=8)
    report = depara.verify(ranking, "./table.csv", models=[MODEL])
    ranked, used = ({int(i.path[:3]) // 4 for i in r.probe.images} for r in (ranking, report))
    assert (len(ranked), len(used), ranked & used) == (8, 12, set())


def test_temperature_is_independent_of_test_labels():
    test = make_classification_pairs(4, seed=1)
    wrong = [(image, test[i - 1][1]) for i, (image, _) in enumerate(test)]
    right, worse = (
        depara.train(MODEL, make_classification_pairs(12), out, test=t, epochs=8)
        for out, t in (("a", test), ("b", wrong))
    )
    first, second = (
        json.loads(Path(out, "depara.json").read_text())["temperature"] for out in "ab"
    )
    assert right.accuracy > 0.8 > 0.2 > worse.accuracy
    assert first == second != 1


def make_arrow_pairs(count):
    rng = np.random.default_rng(0)
    for index, pixels in enumerate(make_images(count)):
        image = Image.fromarray(pixels // 2)
        (x, y) = rng.integers(-3, 4, 2)
        ImageDraw.Draw(image).polygon([(6 + x, 6 + y), (6 + x, 26 + y), (26 + x, 16 + y)], "white")
        yield (ImageOps.mirror(image), "left") if index % 2 else (image, "right")


def test_flip_is_enabled_only_if_it_preserves_labels():
    def is_flip_enabled(data, **options):
        return depara.train(
            MODEL, data, "run", epochs=1, overwrite=True, **options
        ).settings.recipe.flip

    assert not is_flip_enabled(list(make_arrow_pairs(60)))
    assert not is_flip_enabled([*make_arrow_pairs(60), *make_classification_pairs(20, classes=3)])
    assert is_flip_enabled(make_classification_pairs(20))
    assert is_flip_enabled(make_shuffled_pairs(15))
    assert is_flip_enabled(list(make_arrow_pairs(60)), flip=True)
    assert not is_flip_enabled(make_classification_pairs(20), flip=False)


def test_elongated_images_are_not_cropped_and_signed_images_not_clipped():
    long = [
        (np.hstack([x, *make_images(2, seed=i + 9)]), y)
        for i, (x, y) in enumerate(make_classification_pairs(12))
    ]
    uncropped, cropped = (
        depara.select_layer(MODEL, target_data=long, fit=fit) for fit in (None, "crop")
    )
    assert uncropped.ranking[0].accuracy > 0.8 > 0.6 > cropped.ranking[0].accuracy
    assert uncropped.settings.fit == "stretch"
    signed = [(x.astype(np.int16) * 4 - 1024, y) for x, y in make_classification_pairs(6)]
    with pytest.raises(depara.DeparaError, match="pixel_range='-"):
        depara.few_shot(MODEL, signed, "run")
    assert depara.few_shot(MODEL, signed, "run", pixel_range="-1024:0").accuracy > 0.9
    labels = [row.label for row in depara.predict("run", signed, model=MODEL).predictions]
    assert labels == [label for _, label in signed]


def test_similarity_inherits_a_classifiers_resize_mode():
    write_classes(Path("data"), make_classification_pairs(4))
    depara.train("test_resnet,weights=random,size=32", "data", "run", epochs=1, fit="pad")
    assert depara.similarity(["run", MODEL], probe="data").settings.fit == "pad"


def test_a_misspelled_name_in_the_truth_is_an_error():
    models = [
        make_model_spec(seed, name=name) for seed, name in enumerate(["depth", "edges", "normals"])
    ]
    header = "target,source_1,source_2"
    rows = "edges,normals,depth\nnormals,depth,edges"
    Path("truth.csv").write_text(f"{header}\ndepth,normls,edges\n{rows}")
    with pytest.raises(depara.DeparaError, match="'normls' where it lacks 'normals'"):
        depara.similarity(models, probe=make_images(8), truth="truth.csv")


def test_assumed_normalization_is_reported():
    data = make_classification_pairs(4)
    explicit_model = make_model_spec(mean=0.5, std=0.5)
    for model, count in ((MODEL, 1), (explicit_model, 0)):
        reports = (
            depara.select_layer(model, target_data=data),
            depara.few_shot(model, data, f"run{count}"),
        )
        assert [str(report).count("mean=0.485/0.456/0.406") for report in reports] == [count] * 2


def test_verify_does_not_train_on_the_test_split():
    write_classes(Path("data/train"), make_shuffled_pairs(12))
    write_classes(Path("data/test"), make_shuffled_pairs(12, seed=1))
    wide = depara.model_spec(make_network(width=96), size=32)
    ranking = depara.select_layer(wide, target_data="data", images=8)
    report = depara.verify(ranking, "data", models=[wide])
    assert (report.trained, report.tested) == (48, 48)
    assert max(row.accuracy for row in report.rows) < 0.45


def test_temperature_is_fitted_out_of_fold():
    outputs = np.eye(2)[np.arange(10) % 2]
    values = np.arange(10) % 2
    right, one_wrong = (
        decode_out_of_fold(outputs, Labels(Classification(("a", "b")), y, np.arange(10) // 2))
        for y in (values, np.r_[1, 0, values[2:]])
    )
    assert np.isclose(right, one_wrong).all(axis=1).tolist() == [True] * 2 + [False] * 8
