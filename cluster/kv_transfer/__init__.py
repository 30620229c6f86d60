"""Moving KV between workers: the connector, and the link that implements it over CUDA IPC, NCCL or Gloo."""
