"""The Open Inference Protocol: each op is a model of the same name."""
