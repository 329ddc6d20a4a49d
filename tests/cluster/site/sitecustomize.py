"""Python imports this in every process that the cluster's tests start."""

import fences  # noqa: F401
