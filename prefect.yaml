name: tangram-prefect
prefect-version: 3.9.8

# With no pull step, a worker on this machine runs the flows from this folder.
deployments:
  - name: coding
    description: One rollout step on coding tasks.
    entrypoint: flows/coding_step.py:coding_step
    parameters:
      tasks: sample
      agent: oracle
    work_pool:
      name: tangram
