import experiment
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
profile = experiment.start_recording()
model = experiment.Model()
loader = torch.utils.data.DataLoader(experiment.SAMPLES, batch_size=8)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), loader
)
for batch in loader:
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    accelerator.backward(loss)
    optimizer.step()
experiment.save_evidence(profile, [experiment.weights(model), accelerator.gather(loss.detach())])
accelerator.end_training()
