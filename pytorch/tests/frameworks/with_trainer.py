"""Trains halfway, and resumes from the checkpoint."""

import os

import experiment
import transformers


def train(epochs, resumes):
    arguments = transformers.TrainingArguments(
        f"{os.environ['EVIDENCE']}/checkpoints",
        num_train_epochs=epochs,
        learning_rate=0.01,
        save_strategy="epoch",
        use_cpu=True,
        ddp_backend=os.environ.get("DDP_BACKEND"),
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(experiment.Model(), arguments, train_dataset=experiment.SAMPLES)
    trainer.train(resume_from_checkpoint=resumes)
    return trainer.model


train(1, resumes=False)
profile = experiment.start_recording()
experiment.save_evidence(profile, experiment.weights(train(2, resumes=True)))
