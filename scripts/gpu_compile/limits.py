"""The most that each job may ask of an H100."""

from typing import NamedTuple


class Cost(NamedTuple):
    """What one run takes. `hlo.py` defines the counts."""

    launches: int
    round_trips: int
    serial_calls: int
    scratch_mib: int


LIMITS = {
    "W1": Cost(480, 36, 0, 200),
    "W1-intercept": Cost(650, 38, 0, 200),
    "W4": Cost(340, 44, 0, 56),
    "W5": Cost(730, 72, 0, 56),
    "W6": Cost(34, 0, 0, 8),
    "hinge-sweep": Cost(1100, 125, 0, 1300),
    "cross-validate": Cost(700, 72, 0, 96),
    "unpenalised": Cost(370, 48, 0, 32),
    "wide": Cost(350, 44, 0, 200),
    "W1-grad": Cost(680, 54, 0, 1300),
    "W4-grad": Cost(520, 62, 0, 96),
    "W5-grad": Cost(4600, 440, 0, 96),
    "W8": Cost(550, 54, 0, 16),
}
"""About a fifth above what they take, since a member may need a step more on another processor."""
