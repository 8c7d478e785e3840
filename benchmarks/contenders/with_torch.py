"""A plain PyTorch loop, and the model that Lightning trains too. Batches are cut beforehand, with no DataLoader."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import DECAY, EPSILON, LR


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def loaded(layer, **weights):
    for name, parameter in layer.named_parameters():
        value = weights.get(name.replace(".", "_"))
        parameter.data = torch.zeros_like(parameter) if value is None else torch.tensor(np.ascontiguousarray(value))
    return layer


def convolution(spec):
    kernel, stride, groups = spec["kernel"], spec["stride"], spec["groups"]
    *size, inputs, outputs = kernel.shape
    padding = size[0] // 2 if spec["padding"] == "SAME" else 0
    kind = nn.Conv1d if len(size) == 1 else nn.Conv2d

    def make(padding):
        layer = kind(inputs * groups, outputs, size, stride, padding, groups=groups, bias=spec["bias"])
        return loaded(layer, weight=np.moveaxis(kernel, (-1, -2), (0, 1)))

    if stride == 1 or not padding:
        return make(padding)
    # "SAME" pads an even length at its end only.
    return Apply(lambda x, conv: conv(functional.pad(x, (x.shape[-1] % 2, 1) * 2)), make(0))


def layer(spec, channel_axes):
    match spec:
        case {"kind": "relu"}:
            return nn.ReLU()
        case {"kind": "mean"}:
            return Apply(lambda x: x.flatten(2).mean(2) if channel_axes else x.mean(1))
        case {"kind": "flatten"}:
            return Apply(lambda x: x.movedim(1, -1).flatten(1))
        case {"kind": "dense", "kernel": kernel}:
            return loaded(nn.Linear(*kernel.shape), weight=kernel.T)
        case {"kind": "conv"}:
            return convolution(spec)
        case {"kind": "batch_norm"}:
            return (nn.BatchNorm1d if channel_axes == 1 else nn.BatchNorm2d)(spec["width"])
        case {"kind": "layer_norm"}:
            return nn.LayerNorm(spec["width"])
        case {"kind": "max_pool"}:
            return nn.MaxPool2d(spec["size"], spec["stride"], ceil_mode=spec["padding"] == "SAME")
        case {"kind": "residual"}:
            branches = (sequence(spec[name], channel_axes) for name in ("main", "shortcut"))
            return Apply(lambda x, main, shortcut: main(x) + shortcut(x), *branches)
        case {"kind": "embed", "table": table}:
            return loaded(nn.Embedding(*table.shape), weight=table)
        case {"kind": "gru", "input": inputs, "hidden": hidden}:
            gru = loaded(
                nn.GRU(len(inputs), len(hidden), batch_first=True), weight_ih_l0=inputs.T, weight_hh_l0=hidden.T
            )
            return Apply(lambda x, gru: gru(x)[0], gru)
        case {"kind": "attention", "kernels": kernels}:
            attention = nn.MultiheadAttention(len(kernels[0]), spec["heads"], batch_first=True)
            loaded(attention, in_proj_weight=np.hstack(kernels[:3]).T, out_proj_weight=kernels[3].T)
            return Apply(lambda x, attention: attention(x, x, x, need_weights=False)[0], attention)
    raise ValueError(spec["kind"])


def sequence(specs, channel_axes):
    return nn.Sequential(*(layer(spec, channel_axes) for spec in specs))


def build(workload):
    """Return the network and the batches of both sets. Images stay channels-last in memory, which is faster."""
    channel_axes = workload.x.ndim - 2 if workload.layers[0]["kind"] == "conv" else 0

    def tensors(data):
        pairs = ((torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in workload.batches(data))
        return [(x.movedim(-1, 1) if channel_axes else x, y) for x, y in pairs]

    net = sequence(workload.layers, channel_axes)
    if channel_axes == 2:
        net = net.to(memory_format=torch.channels_last)
    return net, tensors(workload.train), tensors(workload.valid)


def optimizer_for(net):
    groups = [
        {"params": [p for p in net.parameters() if (p.ndim > 1) == decays], "weight_decay": DECAY * decays}
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, LR, eps=EPSILON)


def objective(net, x, y):
    logits = net(x)
    return functional.cross_entropy(logits, y), (logits.argmax(1) == y).sum()


def train(workload, clock, variant):
    net, batches, valid = build(workload)
    optimizer = optimizer_for(net)
    clock.start()
    for _ in range(workload.epochs):
        clock.epoch_began()
        net.train()
        total = 0.0
        for x, y in batches:
            optimizer.zero_grad()
            loss, _ = objective(net, x, y)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(y)
        clock.trained()
        net.eval()
        with torch.no_grad():
            for batch in valid:
                objective(net, *batch)
        clock.epoch_ended(total / len(workload.train[1]))
