"""Train a character language model on an endless stream of snippets from Python's own help texts.

The fit is counted in steps, and a callback logs a sample of text as it goes. On the held-out end of the text, the
model needs under 2.7 bits for each character. Counting pairs of characters needs more than 3.4.
"""

import re
from pydoc_data.topics import topics

import numpy as np
from flax import nnx

import fitkit as fk

CONTEXT = 8
text = re.sub(r"[\s|+=*-]+", " ", " ".join(topics.values()))  # This drops the layout, and the lines of tables.
alphabet, tokens = np.unique(list(text), return_inverse=True)
train_tokens, valid_tokens = tokens[:-20_000], tokens[-20_000:]


def examples_at(tokens, ends):
    """Return the characters before each of these positions, and the character at it."""
    return tokens[ends[:, None] + np.arange(-CONTEXT, 0)], tokens[ends]


def endless():
    random = np.random.default_rng(0)
    while True:
        yield examples_at(train_tokens, random.integers(CONTEXT, len(train_tokens), 256))


class LanguageModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(len(alphabet), 16, rngs=rngs)
        self.hidden = nnx.Linear(CONTEXT * 16, 192, rngs=rngs)
        self.head = nnx.Linear(192, len(alphabet), rngs=rngs)

    def __call__(self, context):
        return self.head(nnx.relu(self.hidden(self.embed(context).reshape(len(context), -1))))


class Samples(fk.Callback):
    every_steps = 400

    def on_interval(self, run):
        random = np.random.default_rng(run.step)
        written = list(np.searchsorted(alphabet, list("The class ")))
        for _ in range(70):
            logits = model.predict(np.array([written[-CONTEXT:]]))[0]
            written.append(np.argmax(logits / 0.7 + random.gumbel(size=len(logits))))  # A draw at temperature 0.7.
        run.log(sample="".join(alphabet[written]))


valid = examples_at(valid_tokens, np.arange(CONTEXT, len(valid_tokens)))
model = fk.compile(LanguageModel(nnx.Rngs(0)), loss="cross_entropy")
trainer = fk.Trainer(model, fk.Stream(endless), valid, validate_every_steps=400)
result = trainer.fit_one_cycle(steps=1200, max_lr=1e-2, callbacks=[Samples()])
bits = result.history["val_loss"][-1] / np.log(2)

pairs = np.full((len(alphabet), len(alphabet)), 0.1)
np.add.at(pairs, (train_tokens[:-1], train_tokens[1:]), 1)
bigram_bits = -np.log2((pairs / pairs.sum(axis=1, keepdims=True))[valid_tokens[:-1], valid_tokens[1:]]).mean()
print(f"{bits:.2f} bits for each character; a bigram model needs {bigram_bits:.2f}")
