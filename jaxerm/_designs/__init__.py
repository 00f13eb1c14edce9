"""Design matrices: the only code of a fit that sees the entries of X."""

from jaxerm._designs.base import Design
from jaxerm._designs.compressed import Compressed
from jaxerm._designs.form import Form, Summation
from jaxerm._designs.preparation import in_row_space, prepare
from jaxerm._designs.reading import as_matrix, sparse
from jaxerm._designs.sparse_matrix import Matrix, SparseMatrix

__all__ = [
    "Compressed",
    "Design",
    "Form",
    "Matrix",
    "SparseMatrix",
    "Summation",
    "as_matrix",
    "in_row_space",
    "prepare",
    "sparse",
]
