"""Faults of the network. They need root, and a network namespace that the soak has to itself."""

import ctypes
import subprocess
import time

_NEW_NETWORK = 0x40000000


def _command(line):
    subprocess.run(line.split(), check=True, capture_output=True)


def isolate():
    """Moves this process, which must have no other thread yet, to a new network namespace."""
    if ctypes.CDLL(None).unshare(_NEW_NETWORK):
        raise SystemExit("--network-faults needs root, to make a network namespace")
    _command("ip link set lo up")


def reset_all_but(ports):
    """Resets every connection but those of torch's stores, which do not heal."""
    _command("ss -Kt " + " ".join(f"sport != :{port} dport != :{port}" for port in ports))


def flap(seconds):
    _command("ip link set lo down")
    time.sleep(seconds)
    _command("ip link set lo up")
