"""Trains with a plain training loop under Accelerate."""

# mypy: disable-error-code="import-untyped"
import task
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset


def train() -> list[float]:
    accelerator = Accelerator(cpu=task.on_cpu())
    model = task.llama()
    optimizer = torch.optim.SGD(model.parameters(), task.LEARNING_RATE)
    loader = DataLoader(TensorDataset(task.samples()), task.BATCH // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for (tokens,) in loader:
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    return losses


if __name__ == "__main__":
    task.make_group_on_cpu()
    task.finish(train())
