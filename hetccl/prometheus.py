"""A Prometheus collector of the process's statistics. docs/monitoring.md lists the metrics."""

from __future__ import annotations

from collections.abc import Iterator

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "hetccl.prometheus needs prometheus_client; pip install 'hetccl[prometheus]'"
    ) from error

from .comm.totals import of_the_process
from .link.ledger import LinkName

__all__ = ["Collector"]

# For each key of the statistics: its metric's name, and the help text.
_OF_THE_PROCESS = {
    "calls": ("calls", "Collectives made, and sends and receives completed"),
    "cross_domain_bytes_sent": ("cross_domain_sent_bytes", "Bytes sent to other domains"),
    "host_staged_bytes": ("host_staged_bytes", "Bytes of device tensors staged through the host"),
    "border_reductions": ("border_reductions", "Chunks that a library added up across domains"),
}
_OF_A_LINK = {
    "calls": ("link_calls", "Calls that used the link"),
    "bytes_sent": ("link_sent_bytes", "Bytes sent on the link"),
    "bytes_received": ("link_received_bytes", "Bytes received on the link"),
    "waiting_seconds": ("link_waiting_seconds", "Time that this rank waited for the link's peer"),
}
_LINK_LABELS = "peer", "peer_host", "lane", "transport"


class Collector(registry.Collector):
    """Reports this process's counters, over all of its groups. Register one in each rank.

    It may be registered before any group is made, and goes on after the last is destroyed.
    """

    def collect(self) -> Iterator[Metric]:
        stats = of_the_process()
        for key, (name, text) in _OF_THE_PROCESS.items():
            yield CounterMetricFamily(f"hetccl_{name}", text, stats[key])
        links = [([str(row[key]) for key in LinkName._fields], row) for row in stats["by_link"]]
        for key, (name, text) in _OF_A_LINK.items():
            family = CounterMetricFamily(f"hetccl_{name}", text, labels=_LINK_LABELS)
            for labels, row in links:
                family.add_metric(labels, row[key])
            yield family
        of_links = CounterMetricFamily(
            "hetccl_link_repairs", "Faults that the link survived", labels=[*_LINK_LABELS, "kind"]
        )
        of_control = CounterMetricFamily(
            "hetccl_control_repairs", "Faults that control connections survived", labels=["kind"]
        )
        for kind, count in stats["control_repairs"].items():
            of_control.add_metric([kind], count)
            for labels, row in links:
                of_links.add_metric([*labels, kind], row[kind])
        yield of_links
        yield of_control
