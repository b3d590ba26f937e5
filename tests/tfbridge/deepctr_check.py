"""Train DeepCTR's models through `convert_model`, beside their stock versions.

    pip install --no-deps deepctr==0.9.4
    python tests/tfbridge/deepctr_check.py CRITEO_FILE

It fails unless each pair ends with nearly the same AUC and, with no regularizer, the same
predictions. Training magnifies rounding in xDeepFM: one unit in the last place of its first rows
moves a stock model's predictions by 0.006.
"""

# ruff: noqa: E402
import os
import sys
import types
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"
# DeepCTR would ask the package index for its newest version as it is imported.
sys.modules["deepctr.utils"] = types.SimpleNamespace(check_version=lambda _: None)

import numpy as np
import tf_keras as keras
from deepctr import models
from deepctr.feature_column import DenseFeat, SparseFeat

from embervault.tfbridge import Embedding, convert_model, wrap_optimizer


def read(path):
    cells = np.array([line.split("\t") for line in Path(path).read_text().splitlines()])
    counts = np.where(cells[:, 1:14] == "", "0", cells[:, 1:14]).astype(np.float32)
    inputs = {f"I{n}": np.log1p(column.clip(0)) for n, column in enumerate(counts.T)}
    features = [DenseFeat(name) for name in inputs]
    for n, column in enumerate(cells[:, 14:].T):
        values, inputs[f"C{n}"] = np.unique(column, return_inverse=True)
        features.append(SparseFeat(f"C{n}", len(values), 8))
    return features, inputs, cells[:, 0].astype(np.float32)


def train(model, optimizer, inputs, labels):
    cut = len(labels) * 9 // 10
    model.compile(optimizer, "binary_crossentropy")
    first = {name: column[:cut] for name, column in inputs.items()}
    model.fit(first, labels[:cut], batch_size=256, epochs=3, shuffle=False, verbose=0)
    predictions = model.predict({n: column[cut:] for n, column in inputs.items()}, 1000, verbose=0)
    return predictions, float(keras.metrics.AUC()(labels[cut:], predictions[:, 0]))


def main(path, *names):
    features, inputs, labels = read(path)
    for name in names or ("WDL", "DeepFM", "xDeepFM"):
        for options in {}, {"l2_reg_linear": 0, "l2_reg_embedding": 0}:
            stock = getattr(models, name)(features, features, **options)
            ours = convert_model(stock)
            tables = sum(isinstance(layer, Embedding) for layer in ours.layers)
            found, auc = train(ours, wrap_optimizer(keras.optimizers.Adagrad(0.05)), inputs, labels)
            expected, stock_auc = train(stock, keras.optimizers.Adagrad(0.05), inputs, labels)
            apart = np.abs(found - expected).max()
            print(
                f"{name}, {'no' if options else 'default'} regularizer: {tables} tables, "
                f"AUC {auc:.4f}, stock {stock_auc:.4f}, predictions within {apart:.1e}",
                flush=True,
            )
            assert tables and abs(auc - stock_auc) < 0.005 and (apart < 0.02 or not options)


if __name__ == "__main__":
    main(*sys.argv[1:])
