"""Run tables and model files."""
