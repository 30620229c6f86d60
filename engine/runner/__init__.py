"""One rank's device: the plan of a step, its input batch, and the model runner."""
