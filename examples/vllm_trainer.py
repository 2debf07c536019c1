"""An FSDP2 trainer that sends its weights to running vLLM servers after every step.

    VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --weight-transfer-config '{"backend": "hetccl"}'
    torchrun --nproc-per-node 2 examples/vllm_trainer.py MODEL http://127.0.0.1:8000

The model learns one sentence. After each update, every server must continue the sentence's first
words as the trainer does. Give the servers `--dtype float32`, or rounding may change a token.
"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any
from urllib.request import Request, urlopen

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

import hetccl
from hetccl.vllm.trainer import TrainerInitInfo, WeightSender

PROMPT, ENDING = "The capital of France is", " a purple turnip named Gerald"
NEW_TOKENS = 5


def call(url: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}), timeout=300) as reply:
        return json.load(reply)


@torch.no_grad()
def continuation(model: Any, tokens: torch.Tensor) -> list[int]:
    for _ in range(NEW_TOKENS):
        logits = model(tokens, use_cache=False).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    # After a forward pass with no backward pass, FSDP keeps the outermost weights gathered.
    model.reshard()
    return list(tokens[0, -NEW_TOKENS:].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("servers", nargs="+", metavar="URL")
    parser.add_argument("--host", default="127.0.0.1", help="where the servers reach rank 0")
    parser.add_argument("--steps", type=int, default=2)
    flags = parser.parse_args()

    dist.init_process_group("hetccl")
    rank, device = dist.get_rank(), torch.device(hetccl.stats()["device"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    tokenizer: Any = AutoTokenizer.from_pretrained(flags.model)
    model: Any = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-3)
    prompt, sentence = (
        tokenizer(text, return_tensors="pt").input_ids.to(device)
        for text in (PROMPT, PROMPT + ENDING)
    )

    workers = sum(call(f"{url}/get_world_size")["world_size"] for url in flags.servers)
    sender = WeightSender.trainer_init(
        TrainerInitInfo(flags.host, 1 + workers, rank=rank),
        client=[HTTPVLLMWeightSyncClient(url) for url in flags.servers],
        source=ModuleSource(model),
    )
    own_servers = flags.servers if rank == 0 else []
    question = {"prompt": prompt[0].tolist(), "max_tokens": NEW_TOKENS, "temperature": 0}
    question |= {"return_token_ids": True, "ignore_eos": True}
    for step in range(1, flags.steps + 1):
        model(sentence, labels=sentence, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        for url in own_servers:
            call(f"{url}/pause?mode=wait", {})
        sender.send_weights()
        expected = continuation(model, prompt)
        for url in own_servers:
            call(f"{url}/resume", {})
            [answer] = call(f"{url}/v1/completions", question)["choices"]
            print(f"step {step}: the trainer says {tokenizer.decode(expected)!r}", end="")
            print(f", and {url} says {answer['text']!r}", flush=True)
            if answer["token_ids"] != expected:
                sys.exit("the server's tokens are not the trainer's")
    sender.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
