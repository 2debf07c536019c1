"""Makes the `support` package usable by the tests and by the programs that they start."""

import os
from pathlib import Path

import pytest

# Failed assertions in the shared scenarios then show their values, as those in tests do.
pytest.register_assert_rewrite("support.harness", "support.namespaces", "support.scenarios")

_import_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _import_path))
