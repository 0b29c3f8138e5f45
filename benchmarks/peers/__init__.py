"""The quantizers and runtimes that qir is measured against."""

import os

os.environ["NNCF_CI"] = "1"  # no telemetry; NNCF reads this when it is imported
