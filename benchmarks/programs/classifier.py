"""scikit-learn: train a small neural network on made-up data, and print its loss and its score."""

import sys
import warnings

from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier

epochs = int(sys.argv[1]) if sys.argv[1:] else 50
x, y = make_classification(12_000, n_features=300, n_informative=40, n_classes=10, random_state=0)
network = MLPClassifier((256, 128), solver="sgd", batch_size=1000, max_iter=epochs, tol=0, random_state=0)
with warnings.catch_warnings(action="ignore"):  # It stops before it converges.
    network.fit(x, y)
print(network.loss_, network.score(x, y))
