"""Trains with DeepSpeed's engine, at the ZeRO stage that --stage gives."""

# mypy: disable-error-code="import-not-found"
import argparse

import deepspeed
import task
import torch
import torch.distributed as dist


def train(stage: int) -> list[float]:
    model = task.llama()
    config = {
        "train_batch_size": task.BATCH,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), task.LEARNING_RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses = []
    for batch in task.own_batches(dist.get_rank(), dist.get_world_size()):
        tokens = batch.to(engine.device)
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--local_rank", help="DeepSpeed's launcher adds this")
    task.make_group_on_cpu()
    task.finish(train(parser.parse_args().stage))
