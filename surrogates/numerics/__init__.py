"""Numerical routines that are independent of tables and models."""
