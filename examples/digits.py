"""Train a small convolutional network on scikit-learn's handwritten digits (UCI; Alpaydin and Kaynak)."""

import numpy as np
from flax import nnx
from sklearn.datasets import load_digits

import fitkit as fk


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.second = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, images):
        features = nnx.relu(self.norm(self.second(nnx.relu(self.first(images)))))
        features = nnx.max_pool(features, (2, 2), (2, 2))
        return self.head(self.dropout(features.reshape(len(images), -1)))


digits = load_digits()
train, valid = fk.Dataset(digits.images[..., None] / 16, digits.target).split(0.2, stratify=True)
model = fk.compile(Net(nnx.Rngs(0)), loss="cross_entropy")
print(model.summary(train.x[:32]), end="\n\n")

trainer = fk.Trainer(model, train, valid)
trainer.fit_one_cycle(15, max_lr=3e-3)

predictions = trainer.get_preds()
wrong = np.sum(predictions.decoded != predictions.targets)
print(f"\n{trainer.evaluate()}\n{wrong} of {len(valid)} held-out digits are wrong")
