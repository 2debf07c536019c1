"""The HETCCL_IB_* settings. One that NCCL also has takes NCCL's values, and NCCL's as a default."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hetccl.common import nccl_settings, settings

from .proxy.messages import DMA_BUF, HOST, POINTER

NAMES = (
    "IB_HCA", "IB_GID_INDEX", "IB_SL", "IB_TC", "IB_BULK_SL", "IB_BULK_TC", "IB_TIMEOUT",
    "IB_QPS_PER_CONNECTION", "IB_PCI_RELAXED_ORDERING", "IB_ROUTE", "IB_PYTHON",
)  # fmt: skip
# The settings of NCCL's that hetccl follows.
_FOLLOWED = (
    "IB_HCA", "IB_GID_INDEX", "IB_SL", "IB_TC", "IB_TIMEOUT", "IB_QPS_PER_CONNECTION",
    "IB_PCI_RELAXED_ORDERING", "IB_DISABLE",
)  # fmt: skip
# The routes to try for each value of HETCCL_IB_ROUTE, in order.
_ROUTES = {
    "auto": (DMA_BUF, POINTER, HOST),
    "dma-buf": (DMA_BUF, HOST),
    "peer-memory": (POINTER, HOST),
    "host": (HOST,),
}


@dataclass(frozen=True)
class Options:
    """The parsed settings; docs/rdma.md describes each."""

    hca: str
    is_hca_from_nccl: bool
    gid_index: int  # -1 chooses the best GID
    service_level: int
    traffic_class: int
    bulk_service_level: int
    bulk_traffic_class: int
    timeout: int
    queue_pairs: int  # for each rail; 0 means one for each member of a bonded port
    is_relaxed: bool
    routes: tuple[str, ...]
    # Whether the user has asked for GPUDirect, however far the NIC is from the device.
    insists_on_direct: bool
    python: str
    # The setting that keeps a link without rails off TCP, or "".
    forbids_tcp: str

    @classmethod
    def from_environment(cls) -> Options:
        hca = settings.parsed("IB_HCA", _checked_list, "")
        route = settings.choice("IB_ROUTE", list(_ROUTES))
        return cls(
            hca=hca or nccl_settings.default("IB_HCA", _checked_list, ""),
            is_hca_from_nccl=is_from_nccl("IB_HCA"),
            gid_index=_number("IB_GID_INDEX", -1, 255, default=-1),
            service_level=(level := _number("IB_SL", 0, 15, default=0)),
            traffic_class=(kind := _number("IB_TC", 0, 255, default=0)),
            # Bulk traffic gets no class of its own by default, since another class may be lossy on
            # a fabric that was not set up for it.
            bulk_service_level=settings.number("IB_BULK_SL", 0, 15, default=level),
            bulk_traffic_class=settings.number("IB_BULK_TC", 0, 255, default=kind),
            timeout=_number("IB_TIMEOUT", 1, 31, default=20),
            queue_pairs=_number("IB_QPS_PER_CONNECTION", 1, 128, default=0),
            is_relaxed=_number("IB_PCI_RELAXED_ORDERING", 0, 2, default=2) > 0,
            routes=_ROUTES[route],
            insists_on_direct=route != "auto" or settings.text("REQUIRE_DIRECT") == "1",
            python=settings.text("IB_PYTHON"),
            forbids_tcp=_demand_for_rdma(),
        )

    def for_bulk(self) -> Options:
        level, kind = self.bulk_service_level, self.bulk_traffic_class
        return replace(self, service_level=level, traffic_class=kind)

    @property
    def names_ports(self) -> bool:
        """Whether the list of NICs names those to use, and not those to leave out."""
        return bool(self.hca) and not self.hca.startswith("^")

    def allows(self, device: str, port: int) -> bool:
        return nccl_settings.matches(self.hca, device, port)


def is_from_nccl(name: str) -> bool:
    """Whether a setting has its value from NCCL's, and not from hetccl's own."""
    return bool(nccl_settings.text(name)) and not settings.text(name)


def followed() -> list[str]:
    """Each setting of NCCL's that is in force here, with its value."""
    return [f"NCCL_{name}={nccl_settings.text(name)}" for name in _FOLLOWED if is_from_nccl(name)]


def is_disabled_by_nccl() -> bool:
    """Whether NCCL_IB_DISABLE keeps this rank off RDMA. hetccl's own settings outrank it."""
    number = _without_comment(nccl_settings.text("IB_DISABLE"))
    return not _demand_for_rdma() and number.isdecimal() and int(number) != 0


def _demand_for_rdma() -> str:
    """The setting with which the user insists on RDMA, or "" if there is none."""
    if settings.text("TRANSPORT").lower() == "rdma":
        return "HETCCL_TRANSPORT=rdma"
    return "HETCCL_REQUIRE_DIRECT=1" if settings.text("REQUIRE_DIRECT") == "1" else ""


def _checked_list(listed: str) -> str:
    nccl_settings.matches(listed, "", 1)
    return listed


def _without_comment(number: str) -> str:
    """A number as NCCL reads it, which stops at a comment."""
    return number.partition("#")[0].strip()


def _number(name: str, least: int, most: int, default: int) -> int:
    def parse(given: str) -> int:
        # NCCL takes -1 to mean that the setting is unset.
        digits = _without_comment(given)
        return default if digits == "-1" else settings.parse_number(digits, least, most)

    if settings.text(name):
        return settings.number(name, least, most, default)
    return nccl_settings.default(name, parse, default)
