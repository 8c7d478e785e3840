"""Lightning, with its bar, logger, checkpoints and sanity check off, all of which is in its favour."""

import lightning
from torch.utils.data import DataLoader

from benchmarks.contenders.with_torch import build, objective, optimizer_for


def train(workload, clock, variant):
    class Model(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def configure_optimizers(self):
            return optimizer_for(self.net)

        def on_train_epoch_start(self):
            self.total = 0.0
            clock.epoch_began()

        def training_step(self, batch):
            loss, _ = objective(self.net, *batch)
            self.total += loss.item() * len(batch[1])
            return loss

        def on_validation_start(self):
            clock.trained()

        def validation_step(self, batch):
            objective(self.net, *batch)

        def on_train_epoch_end(self):
            clock.epoch_ended(self.total / len(workload.train[1]))

    net, *sets = build(workload)
    clock.start()
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=workload.epochs, num_sanity_val_steps=0, **off)
    trainer.fit(Model(net), *(DataLoader(batches, batch_size=None) for batches in sets))
