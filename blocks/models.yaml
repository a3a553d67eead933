# The pool of the deep-search and distillation flows: small models, on any machine.
# On GPUs, set `gpus: all` and remove the two settings below it. docs/gpus.md has the rest.
version: 1
gpus: 2
device_type: cpu
device_memory: 700MiB
services:
  policy:
    factory: flows.parts.policy_model:Policy
    options: {name: google/flan-t5-small}
  judge:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    task: reward
  science-teacher:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    task: logprobs
    dtype: float32
  geography-teacher:
    model: distilbert/distilgpt2
    task: logprobs
apis:
  search: {concurrency: 4, rate: 10/s}
  fetch: {concurrency: 8, rate: 20/s}
  llm: {concurrency: 16}
