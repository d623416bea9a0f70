# Runs the kernels' tests and the accuracy cases on a self-hosted GPU runner.
# docs/accuracy.md says which event runs what.
name: Accuracy

on:
  pull_request:
    types: [labeled, synchronize]
  pull_request_review:
    types: [submitted]
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      level:
        type: choice
        options: [pr, main, nightly]

permissions:
  contents: read

jobs:
  choose:
    name: Choose the cases
    # A pull request's code runs only once a maintainer has acted on that very commit, or if it is from this repository.
    if: >-
      !github.event.pull_request
      || (github.event.action == 'labeled' && startsWith(github.event.label.name, 'ci:'))
      || (github.event.action == 'synchronize' && github.event.pull_request.head.repo.full_name == github.repository)
      || (github.event.review.state == 'approved'
          && contains(fromJSON('["OWNER", "MEMBER", "COLLABORATOR"]'), github.event.review.author_association))
    runs-on: ubuntu-latest
    outputs:
      level: ${{ steps.choose.outputs.level }}
      engines: ${{ steps.choose.outputs.engines }}
    steps:
      - id: choose
        env:
          EVENT: ${{ github.event_name }}
          ASKED: ${{ inputs.level }}
          FULL: ${{ contains(github.event.pull_request.labels.*.name, 'ci:full') }}
          VLLM: ${{ contains(github.event.pull_request.labels.*.name, 'ci:vllm') }}
          SGLANG: ${{ contains(github.event.pull_request.labels.*.name, 'ci:sglang') }}
        run: |
          engines='["vllm", "sglang"]'
          case "$EVENT $FULL $VLLM $SGLANG" in
            workflow_dispatch*) level=$ASKED ;;
            schedule* | "pull_request true"*) level=nightly ;;
            pull_request_review*) level="pr" ;;
            push* | *"true true") level=main ;;
            *"true false") level=main engines='["vllm"]' ;;
            *"false true") level=main engines='["sglang"]' ;;
            *) level="" ;;
          esac
          printf 'level=%s\nengines=%s\n' "$level" "$engines" >>"$GITHUB_OUTPUT"

  kernels:
    name: Kernel tests
    needs: choose
    if: needs.choose.outputs.level != ''
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    concurrency:
      group: kernels-${{ needs.choose.outputs.level }}-${{ github.event.pull_request.number }}
      cancel-in-progress: ${{ github.event.pull_request != null }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.review.commit_id || github.event.pull_request.head.sha || github.sha }}
          persist-credentials: false
      - name: Install atom-backend, and vLLM for its FlashMLA
        run: |
          python3 -m venv "$RUNNER_TEMP/kernels"
          "$RUNNER_TEMP/kernels/bin/pip" install vllm==0.36.0 --editable '.[dev]'
          echo "$RUNNER_TEMP/kernels/bin" >>"$GITHUB_PATH"
      - name: Require a GPU, since the tests would fall back on the interpreter
        run: python -c 'import torch; torch.cuda.init()'
      - run: exec pytest --quiet --numprocesses 2 --dist loadfile tests/ops tests/runtime tests/serving

  accuracy:
    name: ${{ matrix.engine }}
    needs: [choose, kernels] # only so that they do not share a GPU
    if: ${{ !cancelled() && needs.choose.outputs.level != '' }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 720
    concurrency:
      group: accuracy-${{ matrix.engine }}-${{ needs.choose.outputs.level }}-${{ github.event.pull_request.number }}
      cancel-in-progress: ${{ github.event.pull_request != null }}
    strategy:
      fail-fast: false
      max-parallel: 1 # a released model takes every GPU
      matrix:
        engine: ${{ fromJSON(needs.choose.outputs.engines) }}
    env:
      ENGINE: ${{ matrix.engine }}
      REQUIREMENT: ${{ matrix.engine == 'vllm' && 'vllm==0.36.0' || 'sglang==0.5.23' }}
      LEVEL: ${{ needs.choose.outputs.level }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.review.commit_id || github.event.pull_request.head.sha || github.sha }}
          persist-credentials: false
      - name: Install the engine, atom-backend and lm-eval
        run: |
          python3 -m venv "$RUNNER_TEMP/engine"
          "$RUNNER_TEMP/engine/bin/pip" install "$REQUIREMENT" .
          python3 -m venv "$RUNNER_TEMP/lm-eval"
          "$RUNNER_TEMP/lm-eval/bin/pip" install 'lm-eval[api]>=0.4.13'
          printf '%s\n' "$RUNNER_TEMP/lm-eval/bin" "$RUNNER_TEMP/engine/bin" >>"$GITHUB_PATH"
      - run: atom-backend check
      - name: Run the cases
        # With exec, a cancellation reaches the command, which then stops its servers.
        run: exec atom-backend accuracy --engine "$ENGINE" --level "$LEVEL" --output accuracy-out
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - name: Show the summary
        if: always()
        run: if [ -f accuracy-out/summary.md ]; then cat accuracy-out/summary.md >>"$GITHUB_STEP_SUMMARY"; fi
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: accuracy-${{ matrix.engine }}
          path: accuracy-out
