"""KServe's Open Inference Protocol, for tensor models."""
