"""Code that the tests and the benchmark scripts share. It is not part of the wheel."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
