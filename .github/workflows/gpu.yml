name: GPU

# Not on pull requests, which would run strangers' code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu
  cancel-in-progress: true

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    container:
      image: nvcr.io/nvidia/pytorch:26.02-py3
      options: --gpus all --ipc host --ulimit memlock=-1
    steps:
      - uses: actions/checkout@v4
      - run: pip install --editable '.[test]'
      - run: launch/ci_gpu.sh
