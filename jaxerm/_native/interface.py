"""The types of src/interface.h, which documents them."""

import enum
from typing import NamedTuple

VERSION = 4
MOST_AXES = 16

INPUTS = (
    *("X", "places", "entries", "indices", "starts"),
    *("y", "weights", "offset", "loss_parameter"),
    *("l1", "l2", "factors", "lower", "upper", "groups", "radius"),
    *("tol", "max_steps", "is_valid", "start"),
    *("given_multipliers", "given_pieces", "right_sides", "right_constraints"),
)
INTEGERS = "places", "indices", "starts", "groups"
"""The inputs that hold integers. All other arrays hold floats."""
RESULTS = (
    *("coefficients", "summary"),
    *("exact", "held", "multipliers", "pieces", "is_known"),
    *("solutions", "solved_constraints"),
)
LOSSES = (
    *("Square", "Huber", "Quadratic", "SquaredHinge", "ModifiedHuber", "SmoothedHinge"),
    *("Logistic", "Exponential", "Poisson", "Gamma", "Tweedie"),
    *("Binomial", "NegativeBinomial", "Softmax"),
    *("Hinge", "Absolute", "Pinball", "EpsilonInsensitive"),
)


class Error(enum.IntEnum):
    NONE = 0
    BAD_ARGUMENTS = 1
    OUT_OF_MEMORY = 2
    INTERNAL = 3


class Input(enum.IntEnum):
    NARROW = 0
    WIDE = 1
    SPARSE_ROWS = 2
    SPARSE_COLUMNS = 3


class Settings(NamedTuple):
    """`loss` is a place in `LOSSES`, and `ball` is the ball's exponent, or 0."""

    loss: int
    ball: int
    input: int
    features: int
    outputs: int
    has_intercept: int
    threads: int
    memory: int
