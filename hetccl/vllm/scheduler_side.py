"""The half of the KV connector that runs in vLLM's scheduler, and decides what is transferred."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import count
from time import monotonic
from typing import Any

from pydantic import ValidationError

from .. import kv
from ..common.log import log, warn_once
from . import weight_version
from .keys import Keys
from .lookups import Lookups
from .messages import Introduction, Report, Step
from .options import Options
from .params import Description, Offered, Params

# How many offers a server remembers having taken. A request for several samples repeats its offer.
_REMEMBERED = 4096
# A client chooses its request's id, and an endpoint refuses a long name. Only logs show this much.
_NAME_LENGTH = 100
# How long running requests wait for a save's blocks before vLLM may preempt one of them.
_SAVE_SECONDS = 1.0


@dataclass
class _Request:
    """What the connector knows of a request. The numbers count tokens from the first."""

    request: Any
    params: Params
    # The prefill server's offer, until it has been fetched or released.
    offered: Offered | None
    keys: Keys
    lookup: Future[int] | None = None
    # What vLLM's own cache had at the last look-up, and whether the rest is to be fetched.
    local: int = 0
    will_fetch: bool = False
    # What the steps so far leave in the request's blocks, and what need not be saved.
    computed: int = 0
    saved: int = 0


@dataclass
class _Job:
    """A transfer that no request waits for. Its blocks are kept until every worker is done."""

    blocks: list[Any]
    workers_left: int
    is_save: bool
    # When running requests first had to wait for the blocks.
    awaited_since: float | None = None


class SchedulerSide:
    """Finds each request's KV on a prefill server or in the store, and saves and offers new KV."""

    def __init__(
        self, config: Any, options: Options, manager: Any, workers: Sequence[Introduction]
    ) -> None:
        if len({worker.model for worker in workers}) > 1:
            raise ValueError("the workers have different models; give all hosts the same one")
        self._role, self._options, self._manager = config.kv_transfer_config, options, manager
        self._workers = [worker.address for worker in workers]
        store = workers[0].open_store(options)
        self._lookups = Lookups(store.lookup, options.timeout_seconds) if store else None
        self._block_size = manager.kv_cache_config.kv_cache_groups[0].block_size
        self._requests: dict[str, _Request] = {}
        self._jobs: dict[int, _Job] = {}
        self._numbers = count()
        self._taken: dict[str, None] = {}
        self._step = Step(weight_version.FIRST)
        # Weights change in the workers, unseen by the scheduler. So after a pause or an idle time,
        # requests wait until the workers have confirmed the version.
        self._weights_can_change = config.weight_transfer_config is not None
        self._is_unsure = self._weights_can_change
        # Whether vLLM's cache may hold KV of earlier weights. If so, none is saved or offered.
        self._is_mixed = False

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def will_free_blocks(self) -> bool:
        """Whether blocks that only saves hold will be free soon, so that no request need give way.

        A preemption frees no block that is being saved, so vLLM would go on to preempt the next
        request too. Offers do not count, since they may last for a lease, and nor do slow saves.
        """
        now, saves = monotonic(), [job for job in self._jobs.values() if job.is_save]
        holders = Counter(block.block_id for job in saves for block in job.blocks)
        waits = []
        for job in saves:
            if any(block.ref_cnt == holders[block.block_id] for block in job.blocks):
                if job.awaited_since is None:
                    job.awaited_since = now
                waits.append(now - job.awaited_since)
        return bool(waits) and max(waits) < _SAVE_SECONDS

    def add(self, request: Any) -> None:
        if request.resumable:
            return  # A streamed prompt's tokens can change after they have been hashed.
        try:
            params = Params.model_validate(request.kv_transfer_params or {})
        except ValidationError as error:
            warn_once(f"a request's kv_transfer_params are ignored: {error}", "kv_transfer_params")
            params = Params()
        offered = params.offered
        if offered and offered.name in self._taken:
            offered = None
        elif offered:
            self._taken[offered.name] = None
            if len(self._taken) > _REMEMBERED:
                del self._taken[next(iter(self._taken))]
        keys = Keys(request, self._step.version)
        self._requests[request.request_id] = _Request(request, params, offered, keys)

    def look_up(self, request: Any, local: int) -> int | None:
        """How many tokens after the first `local` can be read, or None if it is too soon to say."""
        if self._is_unsure:
            self._step.asks_version = True
            return None
        if (state := self._requests.get(request.request_id)) is None:
            return 0
        state.local, state.will_fetch = local, self._can_fetch(state)
        if state.will_fetch and state.offered:
            found = state.offered.tokens
            state.saved = found if state.offered.is_stored else 0
        elif self._lookups:
            size = self._options.store_block_tokens
            if state.lookup is None:
                state.lookup = self._lookups.start(state.keys.of_blocks(request.num_tokens, size))
            if (blocks := self._lookups.blocks(state.lookup)) is None:
                return None
            found = state.saved = blocks * size
        else:
            return 0
        # The model must compute the last token, for its logits.
        return max(0, min(found, int(request.num_tokens) - 1) - local)

    def _can_fetch(self, state: _Request) -> bool:
        if (offered := state.offered) is None:
            return False
        if not self._role.is_kv_consumer:
            why = "this server's kv_role is kv_producer"
        elif offered.tokens > state.request.num_tokens:
            why = "the prompt here is shorter"
        elif offered.digest != state.keys.of_prefix(offered.tokens):
            why = "the prompt, cache_salt, adapter or version of the weights is different here"
        else:
            return True
        warn_once(f"a prefill server's KV is not used, because {why}", why)
        return False

    def allocated(self, request: Any, blocks: list[Any], external: int) -> None:
        """Starts to read `external` tokens into the request's `blocks`."""
        if (state := self._requests.get(request.request_id)) is None:
            return
        state.computed, state.lookup = 0, None
        name, table = request.request_id, [block.block_id for block in blocks]
        tokens = range(state.local, state.local + external)
        if external and state.will_fetch and (offered := state.offered):
            self._step.reads[name] = kv.Fetch(offered.name, table, tokens, sources=offered.workers)
            state.offered = None
        elif external:
            size = self._options.store_block_tokens
            keys = state.keys.of_blocks(tokens.stop + -tokens.stop % size, size)
            via = state.params.read_via
            self._step.reads[name] = kv.Load(name[:_NAME_LENGTH], table, tokens, keys=keys, via=via)
        self._release(state)

    def _release(self, state: _Request) -> None:
        """Tells the prefill server that its offer will not be fetched."""
        if offered := state.offered:
            self._start(kv.Fetch(offered.name, [], range(0), sources=offered.workers), [])
            state.offered = None

    def take_step(self, scheduled: dict[str, int]) -> Step:
        """The workers' transfers, for a step that computes `scheduled` tokens of each request."""
        for name, tokens in scheduled.items():
            if state := self._requests.get(name):
                before = state.request.num_computed_tokens
                # After a failed read, what is computed again may be missing from the store.
                state.saved = min(state.saved, before)
                # Tokens beyond the request's own are speculative.
                state.computed = min(before + tokens, state.request.num_tokens)
                self._save(state)
        step, self._step = self._step, Step(self._step.version)
        return step

    def _save(self, state: _Request) -> None:
        if not self._options.store or self._is_mixed:
            return
        size = self._options.store_block_tokens
        if tokens := range(state.saved // size * size, state.computed // size * size):
            name, keys = state.request.request_id, state.keys.of_blocks(tokens.stop, size)
            table, blocks = self._blocks(name, tokens)
            self._start(kv.Save(name[:_NAME_LENGTH], table, tokens, keys=keys), blocks)
            state.saved = tokens.stop

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Ends a request whose blocks vLLM is about to free, and returns its reply's params."""
        if (state := self._requests.pop(request.request_id, None)) is None:
            return None
        self._is_unsure |= self._weights_can_change and not self._requests
        self._release(state)
        if not state.computed:
            # The request may be waiting for a read.
            self._step.aborted.append(request.request_id)
        if state.params.describe:
            return self._describe().model_dump()
        tokens = min(state.computed, request.num_computed_tokens, request.num_prompt_tokens)
        if not (state.params.do_remote_decode and tokens and request.num_output_tokens):
            return None
        if self._is_mixed or not self._role.is_kv_producer:
            return None
        offered = Offered(
            workers=self._workers,
            nonce=secrets.token_hex(16),
            digest=state.keys.of_prefix(tokens),
            tokens=tokens,
            is_stored=bool(self._options.store),
        )
        table, blocks = self._blocks(request.request_id, range(tokens))
        lease = timedelta(seconds=self._options.lease_seconds)
        self._start(kv.Offer(offered.name, table, range(tokens), lease=lease), blocks)
        return Params(do_remote_prefill=True, offered=offered).model_dump(exclude_defaults=True)

    def _describe(self) -> Description:
        return Description(
            workers=self._workers,
            room=(self._manager.block_pool.num_gpu_blocks - 1) * self._block_size,
            has_store=bool(self._options.store),
            is_producer=self._role.is_kv_producer,
            is_consumer=self._role.is_kv_consumer,
        )

    def _blocks(self, name: str, tokens: range) -> tuple[list[int], list[Any]]:
        """A request's block table, and the blocks that hold `tokens`."""
        [blocks], size = self._manager.get_blocks(name).blocks, self._block_size
        holding = blocks[tokens.start // size : -(-tokens.stop // size)]
        return [block.block_id for block in blocks], list(holding)

    def _start(self, transfer: kv.Offer | kv.Save | kv.Fetch, blocks: list[Any]) -> None:
        # This reference keeps the blocks even if their request ends or is preempted.
        self._manager.block_pool.touch(blocks)
        number = next(self._numbers)
        self._jobs[number] = _Job(blocks, len(self._workers), isinstance(transfer, kv.Save))
        self._step.jobs[number] = transfer

    def take_report(self, report: Report | None) -> None:
        pool = self._manager.block_pool
        for number in report.ended if report else ():
            job = self._jobs[number]
            job.workers_left -= 1
            if not job.workers_left:
                # vLLM evicts in this order, and a prompt's end is of less use than its start.
                pool.free_blocks(reversed(self._jobs.pop(number).blocks))
        if report and report.version is not None:
            self._learn(report.version)
        if self._is_mixed and pool.get_num_free_blocks() == pool.num_gpu_blocks - 1:
            self._is_mixed = not self._manager.reset_prefix_cache()
        if self._is_mixed:
            warn_once(
                "the weights changed while requests were running, so no KV is saved or offered "
                "until the server is idle; call /pause before an update"
            )

    def _learn(self, version: str) -> None:
        self._is_unsure = False
        if version != self._step.version:
            log.info("hetccl: the weights' version is now %s", version)
            self._step.version, self._is_mixed = version, True
            for state in self._requests.values():
                state.keys, state.lookup, state.saved = Keys(state.request, version), None, 0
            # The last step's offers are named for the old weights, but it ran with the new ones.
            # An empty offer fails its fetch at once, where a missing one would be waited for.
            for number, job in self._step.jobs.items():
                if isinstance(job, kv.Offer):
                    self._step.jobs[number] = replace(job, tokens=range(0))

    def expect_new_weights(self) -> None:
        self._is_unsure = self._weights_can_change
