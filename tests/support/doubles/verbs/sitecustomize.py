"""Gives a proxy's copier the doubles of its rank's device. Python runs this file at start-up."""

import os
import sys
from pathlib import Path

names = os.environ.get("DOUBLES", "").replace("nics", "")
if names.strip() and any(word.endswith("copier_main.py") for word in sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[3]))
    from support import doubles

    doubles.install(names)
