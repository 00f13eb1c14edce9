"""The most that each job may ask of an H100."""

from typing import NamedTuple


class Cost(NamedTuple):
    """What one run takes. `hlo.py` defines the counts."""

    launches: int
    round_trips: int
    serial_calls: int
    scratch_mib: int


LIMITS = {
    "W1": Cost(440, 18, 0, 56),
    "W1-intercept": Cost(530, 20, 0, 56),
    "W4": Cost(340, 40, 0, 56),
    "W5": Cost(730, 62, 0, 56),
    "W6": Cost(50, 5, 0, 8),
    "hinge-sweep": Cost(1050, 105, 0, 280),
    "cross-validate": Cost(670, 52, 0, 48),
    "unpenalised": Cost(460, 52, 0, 100),
    "wide": Cost(350, 36, 0, 150),
    "wide-lasso": Cost(6500, 90, 0, 32),
    "text": Cost(470, 18, 0, 24),
    "text-hinge": Cost(3300, 160, 0, 24),
    "W1-grad": Cost(620, 36, 0, 1300),
    "W4-grad": Cost(540, 54, 0, 240),
    "W5-grad": Cost(3400, 230, 0, 270),
    "W8": Cost(520, 45, 0, 30),
}
"""About a fifth above what they take, since a member may need a step more on another processor."""
