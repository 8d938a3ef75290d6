"""Opens the model files of earlier format versions."""
