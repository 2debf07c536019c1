"""A chat of several turns with a real Llama, whose prefill and decode are in different domains.

    python examples/kv_chat.py                     # two local ranks
    python examples/kv_chat.py --devices cuda,cpu  # prefill on a GPU, and decode on the CPU
    torchrun --nproc-per-node 2 examples/kv_chat.py --store /shared/kv
    srun -n 2 hetccl run examples/kv_chat.py --store /shared/kv  # or mpirun, or mpiexec

Rank 0 prefills and rank 1 decodes. They take turns to read the cached KV from the store, so both
read paths are used. Each answer is checked against the answer that a single process gives.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from typing import Any

import local_launch
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from hetccl import kv
from hetccl.kv import transformers as adaptor

QUESTIONS = [
    "What is the capital of France?",
    "Name a river that flows through that city.",
    "Which sea does it reach?",
    "Sum up our talk in one sentence.",
]
GREEDY = {"max_new_tokens": 24, "do_sample": False}


def prefill_turn(model: Any, connector: kv.Connector, prompt: list[int], path: str) -> str:
    """Prefills `prompt` for the decode rank. Returns a line that says how much was cached."""
    with connector.start_load(prompt, decode=1, path=path) as request:
        logits = adaptor.prefill(model, request)
        # The note tells the decode rank the first token of the answer.
        request.wait_for_saves(note=int(logits.argmax()))
    return f"{request.cached} of {len(prompt)} tokens cached, read by the {request.path} rank"


def decode_turn(model: Any, connector: kv.Connector) -> list[int]:
    """Answers the next prefilled prompt, and stores its KV. Returns the prompt and the answer."""
    handover = connector.accept()
    assert handover
    tokens, cache = [*handover.tokens, handover.note], adaptor.cache_of(handover.layers)
    if handover.note != model.generation_config.eos_token_id:
        rest = {**GREEDY, "max_new_tokens": GREEDY["max_new_tokens"] - 1}
        tokens = generate(model, tokens, **adaptor.as_argument(model, cache), **rest)
    connector.store.save(tokens, adaptor.layers_of(cache))
    return tokens


def generate(model: Any, tokens: list[int], **options: Any) -> list[int]:
    ids = torch.tensor([tokens], device=model.device)
    return list(model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist())


def chat(model: Any, tokenizer: Any, folder: str) -> None:
    """Asks each question. Rank 1 sends its answer back, so that rank 0 can print and check it."""
    store, talk = kv.Store(folder, adaptor.layout_of(model, block_tokens=16), limit="1G"), []
    with kv.Connector(store, prefill=[0], decode=[1], memory="256M") as connector:
        model.to(connector.device)
        for turn, question in enumerate(QUESTIONS):
            if dist.get_rank() == 1:
                tokens = decode_turn(model, connector)
                dist.send(torch.tensor(len(tokens)), 0)
                dist.send(torch.tensor(tokens), 0)
                continue
            talk.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
            how = prefill_turn(model, connector, prompt, ("prefill", "decode")[turn % 2])
            dist.recv(length := torch.tensor(0), 1)
            dist.recv(whole := torch.empty(int(length), dtype=torch.int64), 1)
            answer = tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True)
            print(f"> {question}  [{how}]\n{answer}", flush=True)
            assert whole.tolist() == generate(model, prompt, **GREEDY), "one process says otherwise"
            talk.append({"role": "assistant", "content": answer})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--store", help="a folder that both ranks share (default: a temporary one)")
    parser.add_argument("--devices", help="the prefill and the decode device (run alone: cpu,cpu)")
    flags = parser.parse_args()
    if flags.devices and flags.devices.count(",") != 1:
        parser.error(f"--devices {flags.devices} must name two devices, such as cuda,cpu")
    if not local_launch.has_launcher():
        with tempfile.TemporaryDirectory() as folder:
            defaults = ["--devices=cpu,cpu", f"--store={folder}"]
            local_launch.torchrun(2, __file__, *defaults, *sys.argv[1:])
        return
    if not flags.store:
        parser.error("under a launcher, name a shared folder with --store")
    if flags.devices:
        rank = int(os.environ["RANK"])
        os.environ["HETCCL_DOMAIN"] = ("prefill", "decode")[rank]
        os.environ["HETCCL_DEVICE"] = flags.devices.split(",")[rank]
    dist.init_process_group("hetccl")
    # With 16-bit floats, summing in another order can change a logit enough to change the token.
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    chat(model, AutoTokenizer.from_pretrained(flags.model), flags.store)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
