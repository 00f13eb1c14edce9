"""Pytrees, input checks, arithmetic, control flow and result tables."""
