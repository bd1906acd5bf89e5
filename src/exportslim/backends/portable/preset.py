"""ExecuTorch's portable kernels: plain loops, where arithmetic is as costly as movement."""

from exportslim.backends.target import Target, no_partitioners
from exportslim.backends.timing import portable_time

PORTABLE = Target("portable", portable_time, partitioners=no_partitioners)
