"""The surrogate models and their shared components."""
