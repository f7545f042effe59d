"""``few-shot``'s heads against a linear probe: python -m benchmarks.few_shot DATA [MODEL]

DATA holds transfer/TASK/{train,test}, and a CSV in each directory of regression/ and multilabel/.
The probe is scikit-learn's, on the standardized features of the model's last layer.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

import depara
from benchmarks.common import describe_hardware, load_or_compute, print_table, use_benchmark_cache
from depara_probes import list_labeled_images

DEFAULT_MODEL = "mobilenetv3_small_100.lamb_in1k,size=112"
IMAGES_PER_CLASS = 10
PROBE = "linear probe"


def measure_heads(model, train, test, task, methods):
    """Fit on ``train``, and return each head's metric on ``test``: lists of (path, label) pairs.

    The probe is tested on the images that ``few-shot`` tested, which excludes near-duplicates.
    """
    results = {}
    for method in methods:
        with TemporaryDirectory() as directory:
            report = depara.few_shot(
                model, train, directory, test=test, task=task, method=method, fit="stretch"
            )
        results[method] = report.accuracy
    skipped = {Path(image.path).parts[-2:] for image in report.skipped}
    test = [pair for pair in test if pair[0].parts[-2:] not in skipped]
    assert len(test) == report.tested
    (train_features, train_labels), (test_features, test_labels) = (
        (depara.extract_features(model, list(paths), fit="stretch"), labels)
        for paths, labels in (zip(*pairs, strict=True) for pairs in (train, test))
    )
    head = LogisticRegression(max_iter=1000)
    if task == "regression":
        head = RidgeCV(alphas=np.logspace(0, 5, 11))
    elif task == "multilabel":
        head = OneVsRestClassifier(head)
        binarizer = MultiLabelBinarizer().fit(train_labels)
        train_labels, test_labels = map(binarizer.transform, (train_labels, test_labels))
    probe = make_pipeline(StandardScaler(), head).fit(train_features, train_labels)
    if task == "multilabel":
        metric = roc_auc_score(test_labels, probe.decision_function(test_features))
    else:
        compute_metric = r2_score if task == "regression" else balanced_accuracy_score
        metric = compute_metric(test_labels, probe.predict(test_features))
    return results | {PROBE: float(metric)}


def measure_classification(model, directory):
    """Fit on ``IMAGES_PER_CLASS`` random training images of each class, and test on test/."""
    rng = np.random.default_rng(0)
    train = [
        (path, path.parent.name)
        for class_directory in sorted((directory / "train").iterdir())
        for path in rng.permutation(sorted(class_directory.iterdir()))[:IMAGES_PER_CLASS]
    ]
    test = [(path, path.parent.name) for path in sorted(directory.glob("test/*/*"))]
    return measure_heads(model, train, test, "classification", ["ridge", "capm"])


def measure_table(model, table, task):
    """Fit on a random half of the images in ``table``, and test on the other half."""
    entries = list_labeled_images(table, task).entries
    order = np.random.default_rng(0).permutation(len(entries))
    pairs = [(Path(entries[index].source), entries[index].label) for index in order]
    return measure_heads(model, pairs[::2], pairs[1::2], task, ["ridge"])


def main(data_directory, model=DEFAULT_MODEL):
    use_benchmark_cache()
    print(f"{model}; {describe_hardware()}")
    data = Path(data_directory).resolve()
    results = {
        table.parent.name: load_or_compute(
            f"few-shot/{model}/{table.parent.name}", partial(measure_table, model, table, task)
        )
        for task in ("regression", "multilabel")
        for table in sorted(data.glob(f"{task}/*/*.csv"))
    }
    rows = [[name, f"{x[PROBE]:.2f}", f"{x['ridge']:.2f}"] for name, x in results.items()]
    print_table("R² or mean ROC AUC, fitted on half of each set", ["set", PROBE, "ridge"], rows)

    heads = [PROBE, "capm", "ridge"]
    results = {
        directory.name: load_or_compute(
            f"few-shot/{model}/{directory.name}", partial(measure_classification, model, directory)
        )
        for directory in sorted((data / "transfer").iterdir())
    }
    results["mean"] = {head: np.mean([x[head] for x in results.values()]) for head in heads}
    rows = [[name, *(f"{100 * x[head]:.1f}" for head in heads)] for name, x in results.items()]
    print_table(f"Balanced accuracy, {IMAGES_PER_CLASS} images a class", ["task", *heads], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
