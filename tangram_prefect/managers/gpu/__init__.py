"""Services on devices, evict-on-execution. Needs only torch, transformers, pynvml and pydantic."""
