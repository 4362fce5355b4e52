"""Where the ranks outlive a fit, it also resumes from a checkpoint."""

import os

import experiment
import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = experiment.Model()

    def on_train_start(self):
        self.profile = experiment.start_recording()

    def training_step(self, batch):
        self.log("rows", torch.tensor(len(batch["inputs"]) + self.global_rank), sync_dist=True)
        return self.model(**batch)["loss"]

    def on_train_end(self):
        result = [experiment.weights(self), self.trainer.callback_metrics["rows"]]
        experiment.save_evidence(vars(self).pop("profile"), result)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def fit(epochs, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=os.environ["STRATEGY"],
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(experiment.SAMPLES, batch_size=8)
    trainer.fit(Module(), loader, ckpt_path=checkpoint)
    return trainer


if __name__ == "__main__":
    first = fit(1)
    if os.environ["STRATEGY"] == "ddp":
        first.save_checkpoint(path := f"{os.environ['EVIDENCE']}/half.ckpt")
        fit(2, path)
