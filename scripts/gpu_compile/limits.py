"""The most that each job may ask of an H100."""

from typing import NamedTuple


class Cost(NamedTuple):
    """What one run takes. `hlo.py` defines the counts."""

    launches: int
    round_trips: int
    serial_calls: int
    scratch_mib: int


LIMITS = {
    "W1": Cost(1900, 130, 0, 64),
    "W1-intercept": Cost(2800, 160, 0, 64),
    "W4": Cost(330, 40, 0, 96),
    "W5": Cost(670, 60, 0, 96),
    "W6": Cost(32, 0, 0, 8),
    "hinge-sweep": Cost(2000, 130, 0, 2048),
    "cross-validate": Cost(2900, 250, 0, 64),
    "unpenalised": Cost(350, 40, 0, 64),
    "wide": Cost(330, 40, 0, 64),
    "W1-grad": Cost(2000, 150, 0, 1200),
    "W4-grad": Cost(530, 60, 0, 96),
    "W5-grad": Cost(4200, 390, 0, 96),
    "W8": Cost(550, 50, 0, 16),
}
