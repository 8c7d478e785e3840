"""One script for every host, and for every restart: `srun python examples/many_hosts.py runs/digits`.

Slurm and Cloud TPU are detected. Elsewhere, add `--coordinator HOST:PORT --processes N --rank I`.
"""

import argparse

import jax
from flax import nnx
from sklearn.datasets import load_digits

import fitkit as fk


def train(directory):
    x, y = load_digits(return_X_y=True)
    train, valid = fk.Dataset(x / 16, y).split(0.2, stratify=True)
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 10, rngs=rngs))
    model = fk.compile(net, loss="cross_entropy")
    trainer = fk.Trainer(model, train, valid, batch_size=128, directory=directory, if_exists="resume")
    trainer.fit_one_cycle(20, max_lr=2e-2)
    predictions = trainer.get_preds()  # In every process, like all of the trainer's methods.
    if jax.process_index() == 0:
        print(predictions.report())
    return predictions.score("accuracy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--rank", type=int)
    options = parser.parse_args()
    by_hand = {"coordinator_bind_address": options.coordinator, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(
        options.coordinator, options.processes, options.rank, **by_hand if options.coordinator else {}
    )
    train(options.directory)
