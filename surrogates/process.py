"""Which process imported the package. It is recorded at once, although most modules load on first use."""

import os

IMPORTING_PID = os.getpid()
