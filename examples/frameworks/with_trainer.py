"""Trains with Hugging Face's Trainer."""

import tempfile

import task
from transformers import Trainer, TrainingArguments


def train() -> list[float]:
    """Returns each step's loss, followed by the evaluation loss."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=task.on_cpu(),
            num_train_epochs=1,
            optim="sgd",
            learning_rate=task.LEARNING_RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
            ddp_find_unused_parameters=False,
        )
        arguments.per_device_train_batch_size = task.BATCH // arguments.world_size
        dataset = [{"input_ids": tokens, "labels": tokens} for tokens in task.samples()]
        trainer = Trainer(task.llama(), arguments, train_dataset=dataset, eval_dataset=dataset)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return [*losses, trainer.evaluate()["eval_loss"]]


if __name__ == "__main__":
    task.make_group_on_cpu()
    task.finish(train())
