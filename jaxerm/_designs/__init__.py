"""Design matrices: the only code of a fit that sees the entries of X."""

from jaxerm._designs.base import Design
from jaxerm._designs.form import Form, Summation
from jaxerm._designs.preparation import in_row_space, prepare

__all__ = ["Design", "Form", "Summation", "in_row_space", "prepare"]
