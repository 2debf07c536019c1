"""Trains with Lightning. --strategy, --devices and --nodes are passed to its Trainer."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any
import argparse

import lightning
import task
import torch
from torch.utils.data import DataLoader, TensorDataset


class Module(lightning.LightningModule):
    """The task's Llama. It records each step's loss over the global batch."""

    def __init__(self) -> None:
        super().__init__()
        self.model = task.llama()
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=batch[0], labels=batch[0]).loss
        self.losses.append(float(self.trainer.strategy.reduce(loss.detach().clone())))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), task.LEARNING_RATE)

    def train_dataloader(self) -> DataLoader[tuple[torch.Tensor, ...]]:
        own = task.own_batches(self.global_rank, self.trainer.world_size)
        return DataLoader(TensorDataset(torch.cat(own)), len(own[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    flags = parser.parse_args()
    module = Module()
    lightning.Trainer(
        accelerator="cpu" if task.on_cpu() else "auto",
        strategy=flags.strategy,
        devices=flags.devices,
        num_nodes=flags.nodes,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    ).fit(module)
    task.finish(module.losses)
