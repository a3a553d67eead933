# A pool. Use it with TANGRAM_POOL=blocks/pool.yaml, `tangram step --pool`, or `pool=` in Python.
# Every setting is optional; docs/pools.md lists them.
version: 1
memory: 8GiB
scheduler: adaptive
objective: act  # or step, for synchronous training
apis:
  llm:
    concurrency: 16
  search:
    concurrency: 4
    rate: 10/s
