"""Recurrence kernels. They act on arrays and know nothing of models."""

from zoo.ops.cell import cell_scan
from zoo.ops.linear import complex_recurrence, linear_recurrence
from zoo.ops.matrix import matrix_recurrence
from zoo.ops.method import ScanMethod, scan_method
from zoo.ops.project import project
from zoo.ops.selective import selective_scan

__all__ = [
    "ScanMethod",
    "cell_scan",
    "complex_recurrence",
    "linear_recurrence",
    "matrix_recurrence",
    "project",
    "scan_method",
    "selective_scan",
]
