"""The entry point that vLLM calls in each of its processes, before it reads its configuration."""

from __future__ import annotations

import os
from importlib.metadata import version

from ..common.constants import NAME, REDIRECTING
from ..common.log import warn_once

TESTED = "0.36"
CONNECTOR = "HetcclConnector"


def register() -> None:
    """Makes hetccl's classes known by name. Under `hetccl run`, also takes over vLLM's groups."""
    if not version("vllm").startswith(f"{TESTED}."):
        # vLLM loads this plug-in whether or not it is wanted, so it must not stop other versions.
        warn_once(f"the plug-in for vLLM is off: it needs vLLM {TESTED}, not {version('vllm')}")
        return
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer import factory

    KVConnectorFactory.register_connector(CONNECTOR, f"{__package__}.connector", CONNECTOR)
    factory.WeightTransferEngineFactory.register_engine(
        NAME, f"{__package__}.weight_receiver", "WeightReceiver"
    )
    if os.environ.get(REDIRECTING):
        _take_over_groups()


def _take_over_groups() -> None:
    """Changes the platform that vLLM has detected, since it allows only one outside platform."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    platform.dist_backend = NAME
    platform.vendors_communicator = current_platform.get_device_communicator_cls()
    platform.get_device_communicator_cls = staticmethod(
        lambda: f"{__package__}.communicator.choose"
    )
