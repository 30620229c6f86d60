"""From settings to a runner: the model config, then the model loader, then the sizes of the buffers."""
