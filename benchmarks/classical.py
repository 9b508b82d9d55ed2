"""Models from scikit-learn and LightGBM beside ONNX Runtime, for 1 and 10,000 rows: `classical.py [WORD...]`.

Both run through their `InferenceSession`. A figure is the least of many interleaved calls.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import ensemble, linear_model, svm
from sklearn.datasets import make_classification
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tilecast.onnxruntime

FEATURES = 30
ROWS = 10_000
LOGISTIC = make_pipeline(SimpleImputer(), StandardScaler(), linear_model.LogisticRegression())
# Each estimator, with its classes (0 for a regressor), the rows that it learns from, and whether some features are NaN.
MODELS = {
    "random forest, unpruned": (ensemble.RandomForestClassifier(random_state=0), 3, 12_000, False),
    "random forest, depth 8": (ensemble.RandomForestClassifier(max_depth=8, random_state=0), 2, 3000, False),
    "gradient boosting": (ensemble.GradientBoostingRegressor(random_state=0), 0, 1000, False),
    "LightGBM": (lightgbm.LGBMClassifier(n_jobs=1, verbose=-1), 2, 12_000, False),
    "LightGBM, 10 classes, NaNs": (lightgbm.LGBMClassifier(n_jobs=1, verbose=-1), 10, 6000, True),
    "logistic pipeline": (LOGISTIC, 3, 3000, True),
    "ridge pipeline": (make_pipeline(StandardScaler(), linear_model.Ridge()), 0, 3000, False),
    "SVM": (svm.SVC(), 3, 1000, False),
}


def table(classes, has_gaps):
    x, y = make_classification(22_000, FEATURES, n_informative=15, n_classes=classes or 9, flip_y=0.05, random_state=0)
    if has_gaps:
        x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    return x.astype(np.float32), y


def exported(estimator, x, has_maps):
    if isinstance(estimator, lightgbm.LGBMModel):
        types = [("X", FloatTensorType([None, FEATURES]))]
        return onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=has_maps)
    return skl2onnx.to_onnx(estimator, x[:1], options={"zipmap": has_maps} if hasattr(estimator, "classes_") else None)


def files(name, folder):
    """With and without ZipMap. They are trained once."""
    estimator, classes, rows, has_gaps = MODELS[name]
    paths = {False: folder / f"{name}.onnx"}
    if classes and name != "SVM":
        paths[True] = folder / f"{name} + ZipMap.onnx"
    x, y = table(classes, has_gaps)
    if not all(path.exists() for path in paths.values()):
        estimator.fit(x[:rows], y[:rows])
        for has_maps, path in paths.items():
            path.write_bytes(exported(estimator, x, has_maps).SerializeToString())
    return paths.values(), x[-ROWS:]


def session(library, path, threads):
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return library.InferenceSession(path, options, ["CPUExecutionProvider"])


def as_numbers(result):
    return np.array([list(row.values()) for row in result]) if isinstance(result, list) else result


def least_microseconds(sessions, x):
    feeds = {"X": x}
    ours, theirs = (as_numbers(each.run(None, feeds)[-1]) for each in sessions)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    least = [np.inf] * len(sessions)
    for _ in range(5):
        for n, each in enumerate(sessions):
            time.sleep(0.05)  # The other's threads stop spinning.
            deadline = time.perf_counter() + 0.05
            while (start := time.perf_counter()) < deadline:
                each.run(None, feeds)
                least[n] = min(least[n], time.perf_counter() - start)
    return [seconds * 1e6 for seconds in least]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("build/classical"), help="where the models are kept")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    print("| Model | 1 row (µs) | ONNX Runtime | 10,000 rows (ms) | ONNX Runtime |\n|---" + "|---:" * 4 + "|")
    for name in MODELS:
        if not any(word in name for word in options.words):
            continue
        paths, x = files(name, options.folder)
        for path in paths:
            sessions = [session(library, path, options.threads) for library in (tilecast.onnxruntime, onnxruntime)]
            times = [*least_microseconds(sessions, x[:1]), *(t / 1000 for t in least_microseconds(sessions, x))]
            print(f"| {path.stem} | " + " | ".join(f"{float(f'{t:.3g}'):g}" for t in times) + " |", flush=True)


if __name__ == "__main__":
    main()
