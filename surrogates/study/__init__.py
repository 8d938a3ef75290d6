"""The study around a model: design, simulate, compare, explain, calibrate, choose the next runs."""
