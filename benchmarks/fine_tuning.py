"""A fine-tuning step of a pretrained network, in fitkit and in a plain PyTorch loop: its time and peak memory.

Both start from the same published weights and a new head, and train all of them with AdamW in float32, on the CPU.
With LoRA, they train only the head, and adapters on the query and value projections.
Each trial is a process of its own, and the libraries take turns. The first steps of a trial are not timed.
"""

import argparse
import functools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CLASSES, RATE, DECAY = 10, 1e-4, 0.01
RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Workload(NamedTuple):
    """A network in both libraries, and its inputs.

    Attributes:
        size: The default size of a row, such as the side of an image.
        inputs: Returns `rows` inputs of a `size`, as an array or a dict of arrays, given `(generator, rows, size)`.
        in_fitkit: Returns the module.
        in_torch: Returns the parameters that train, and a function from a batch of inputs to logits.
        trainable: The filter of the parameters that train in fitkit, or None for all.
    """

    size: int
    inputs: Callable
    in_fitkit: Callable
    in_torch: Callable
    trainable: tuple[str, ...] | None = None


def images(generator, rows, size):
    return generator.random((rows, size, size, 3), np.float32)


def resnet_in_fitkit():
    import fitkit as fk

    return fk.nets.ResNet.pretrained(RESNET, classes=CLASSES)


def resnet_in_torch():
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.contenders.torch_resnet import resnet

    weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
    weights |= torch.nn.Linear(512, CLASSES).state_dict(prefix="fc.")
    for name, array in weights.items():
        if array.ndim == 4:
            weights[name] = array.contiguous(memory_format=torch.channels_last)
    params = [array.requires_grad_() for name, array in weights.items() if name.endswith(("weight", "bias"))]
    return params, lambda x: resnet(weights, x, training=True)


def texts(generator, rows, size):
    mask = np.arange(size) < generator.integers(size // 2, size + 1, (rows, 1))
    return {"input_ids": generator.integers(1000, 30000, (rows, size)) * mask, "attention_mask": mask.astype(np.int64)}


def minilm_in_fitkit(lora_rank=None):
    import fitkit as fk

    return fk.nets.Bert.pretrained(MINILM, classes=CLASSES, lora_rank=lora_rank)


def minilm_in_torch(lora_rank=None):
    import torch
    from transformers import BertModel, logging

    logging.set_verbosity_error()  # It would report the pooler, which is left out on purpose.
    body = BertModel.from_pretrained(MINILM, add_pooling_layer=False).train().requires_grad_(lora_rank is None)
    width = body.config.hidden_size
    head = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(width, CLASSES))
    trained = [head]
    if lora_rank is None:
        trained.append(body)
    else:
        for block in body.encoder.layer:
            trained += [
                attach_adapter(layer, lora_rank) for layer in (block.attention.self.query, block.attention.self.value)
            ]

    def forward(x):
        mask = x["attention_mask"][..., None]
        return head((body(**x).last_hidden_state * mask).sum(1) / mask.sum(1))

    return [param for module in trained for param in module.parameters()], forward


def attach_adapter(layer, rank):
    """Add a low-rank term to the output of a PyTorch layer, and return the module that computes it."""
    from torch import nn

    adapter = nn.Sequential(
        nn.Linear(layer.in_features, rank, bias=False), nn.Linear(rank, layer.out_features, bias=False)
    )
    nn.init.zeros_(adapter[1].weight)
    layer.register_forward_hook(lambda _, inputs, output: output + adapter(inputs[0]))
    return adapter


WORKLOADS = {
    "resnet18": Workload(224, images, resnet_in_fitkit, resnet_in_torch),
    "minilm": Workload(64, texts, minilm_in_fitkit, minilm_in_torch),
    "minilm-lora": Workload(
        64, texts, functools.partial(minilm_in_fitkit, 8), functools.partial(minilm_in_torch, 8), ("lora", "head")
    ),
}


def fitkit_step_seconds(workload, x, y, batch_size):
    import fitkit as fk

    class Clock(fk.Callback):
        def on_epoch_end(self, run, scores):
            ends.append(time.perf_counter())

    ends = []
    model = fk.compile(
        workload.in_fitkit(), loss="cross_entropy", lr=RATE, weight_decay=DECAY, trainable=workload.trainable
    )
    fk.Trainer(model, (x, y), batch_size=batch_size, progress=False).fit(2, callbacks=[Clock()])
    return (ends[1] - ends[0]) * batch_size / len(y)


def torch_step_seconds(workload, x, y, batch_size):
    import torch

    def taken(array, rows):
        if isinstance(array, dict):
            return {name: taken(part, rows) for name, part in array.items()}
        return torch.from_numpy(array[rows])

    params, forward = workload.in_torch()
    optimizer = torch.optim.AdamW(params, RATE, weight_decay=DECAY, fused=True)
    ends = []
    for _ in range(2):
        for rows in np.random.default_rng(0).permutation(len(y)).reshape(-1, batch_size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(forward(taken(x, rows)), taken(y, rows)).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return (ends[1] - ends[0]) * batch_size / len(y)


LIBRARIES = {"fitkit": fitkit_step_seconds, "PyTorch": torch_step_seconds}


def trial(library, name, options):
    """Train for two epochs in this process, and print the second's seconds a step, and the peak memory, as JSON."""
    workload = WORKLOADS[name]
    generator = np.random.default_rng(0)
    rows = options.batch_size * options.steps
    x = workload.inputs(generator, rows, options.size or workload.size)
    seconds = LIBRARIES[library](workload, x, np.arange(rows) % CLASSES, options.batch_size)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"step": seconds, "memory": peak}))


def run_trial(library, name):
    command = [sys.executable, "-m", "benchmarks.fine_tuning", *sys.argv[1:], "--trial", library, name]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def compare(name, options):
    results = {library: [] for library in LIBRARIES}
    for _ in range(options.repeats):
        for library in LIBRARIES:
            results[library].append(run_trial(library, name))

    size = options.size or WORKLOADS[name].size
    print(f"{name}, size {size}, batch {options.batch_size}, {options.repeats} interleaved runs")
    for key, title, unit in (("step", "ms a step", 1e-3), ("memory", "MB at the peak", 1e6)):
        ours, theirs = (np.array([result[key] for result in results[library]]) / unit for library in LIBRARIES)
        ratios = ours / theirs
        print(
            f"  {title:16}fitkit {statistics.median(ours):6.0f}   PyTorch {statistics.median(theirs):6.0f}   "
            f"fitkit / PyTorch {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--size", type=int, help="the size of a row, in place of each workload's own")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5, help="the steps that are timed in a trial")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trial", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial:
        trial(*options.trial, options)
        return
    for name in options.workloads:
        compare(name, options)


if __name__ == "__main__":
    main()
