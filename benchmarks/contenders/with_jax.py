"""Loops written by hand: `nnx.jit`, `jax.jit` on flat leaves, and `lax.scan` over data on the device."""

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.contenders.flax_models import build
from benchmarks.workloads import DECAY, LR

OPTIMIZER = optax.adamw(LR, weight_decay=DECAY, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params))


def objective(net, x, y):
    logits = net(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), (logits.argmax(-1) == y).mean()


def nnx_epochs(net, workload):
    optimizer = nnx.Optimizer(net, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer, x, y):
        scores, grads = nnx.value_and_grad(objective, has_aux=True)(net, x, y)
        optimizer.update(net, grads)
        return scores

    while True:
        yield [step(net, optimizer, *batch)[0] for batch in workload.batches(workload.train)]


def pure_epochs(net, workload, scan):
    graph, params, rest = nnx.split(net, nnx.Param, ...)
    leaves, tree = jax.tree.flatten((params, rest, OPTIMIZER.init(params)))

    def step(leaves, batch):
        params, rest, state = tree.unflatten(leaves)

        def loss_and_rest(params):
            model = nnx.merge(graph, params, rest, copy=True)
            loss, accuracy = objective(model, *batch)
            return loss, (accuracy, nnx.state(model, nnx.Not(nnx.Param)))

        (loss, (accuracy, rest)), grads = jax.value_and_grad(loss_and_rest, has_aux=True)(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, state)), (loss, accuracy)

    def many(leaves, x, y, rows):
        return jax.lax.scan(lambda leaves, rows: step(leaves, (x[rows], y[rows])), leaves, rows)

    one, many = jax.jit(step, donate_argnums=0), jax.jit(many, donate_argnums=0)
    batches = workload.batches(workload.train)
    data = jax.device_put(workload.train) if scan else None
    while True:
        losses = []
        if scan:
            rows = np.arange((len(batches) - 1) * workload.batch).reshape(-1, workload.batch)
            leaves, scores = many(leaves, *data, rows)
            losses += list(np.asarray(scores[0]))
        for batch in batches[len(losses) :]:
            leaves, scores = one(leaves, batch)
            losses.append(scores[0])
        nnx.update(net, *tree.unflatten(leaves)[:2])
        yield losses


def train(workload, clock, variant):
    net = build(workload.layers)
    clock.start()
    epochs = nnx_epochs(net, workload) if variant == "nnx" else pure_epochs(net, workload, variant == "scan")
    validate = nnx.jit(objective)
    sizes = [len(y) for _, y in workload.batches(workload.train)]
    for _ in range(workload.epochs):
        clock.epoch_began()
        losses = next(epochs)
        jax.block_until_ready(losses[-1])
        clock.trained()
        net.eval()
        jax.block_until_ready([validate(net, *batch) for batch in workload.batches(workload.valid)])
        net.train()
        clock.epoch_ended(np.average(jax.device_get(losses), weights=sizes))
