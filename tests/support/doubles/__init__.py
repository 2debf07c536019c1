"""Stand-ins for hardware, at the drivers' boundary, so that hetccl's own code runs unchanged.

A rank gets those that its DOUBLES variable names. Their devices' memory is the host's. Their
streams run each operation at once, unless the list begins with "late"; see late.py.
"""

from importlib import import_module

import pytest

from support import CHECKOUT

# The vendors' own packages, which scripts/fetch-vendors puts here.
VENDORS = CHECKOUT / ".vendors"


def needs_vendor(package):
    missing = not (VENDORS / package).is_dir()
    return pytest.mark.skipif(missing, reason=f"needs the package {package}: scripts/fetch-vendors")


def install(names):
    for name in names.split():
        import_module(f"support.doubles.{name}").install()
