"""From a model's point predictions to the distribution of a new run."""
