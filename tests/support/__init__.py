"""What the tests share: the harness, scenarios, hardware doubles and stored data."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DATA = Path(__file__).with_name("data")
PROGRAMS = Path(__file__).with_name("programs")
