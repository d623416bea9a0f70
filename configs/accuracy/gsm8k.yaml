# GSM8K on released weights, for one machine with eight GPUs. None of these has been run by this project.
format: atom-accuracy/1

shared:
  - &gsm8k
    task: lm-eval
    level: nightly
    threshold: 0.94
    start_timeout_s: 7200
    lm_eval: {name: gsm8k, metric: "exact_match,flexible-extract", fewshot: 3, concurrency: 64}
  - &r1
    <<: *gsm8k
    model: deepseek-ai/DeepSeek-R1-0528
    baseline:
      value: 0.955
      source: ROCm/ATOM, .github/benchmark/models_accuracy.json, 3-shot on AMD's engine
  - &v4
    <<: *gsm8k
    model: deepseek-ai/DeepSeek-V4-Pro
    baseline:
      value: 0.945
      source: reported for SGLang with its top-k v2; the variant and the number of shots are not known
  - &k3
    <<: *gsm8k
    model: moonshotai/Kimi-K3
    baseline:
      value: 0.95
      source: ROCm/ATOM, .github/benchmark/models_accuracy.json, marked there as provisional

cases:
  - {<<: *r1, name: vllm-r1-gsm8k, engine: vllm, args: --tensor-parallel-size 8 --max-model-len 16384}
  - {<<: *r1, name: sglang-r1-gsm8k, engine: sglang, args: --tp 8 --context-length 16384}

  - <<: *v4
    name: vllm-v4-gsm8k
    engine: vllm
    args: --tensor-parallel-size 8 --max-model-len 16384 --block-size 256 --kv-cache-dtype fp8

  - <<: *v4
    name: sglang-v4-gsm8k
    engine: sglang
    args: >-
      --tp 8 --page-size 256 --swa-full-tokens-ratio 0.10 --chunked-prefill-size 16384
      --max-running-requests 256 --kv-cache-dtype fp8_e4m3 --disable-radix-cache
      --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1
      --speculative-num-draft-tokens 4

  - <<: *k3
    name: vllm-k3-gsm8k
    engine: vllm
    args: --tensor-parallel-size 8 --max-model-len 16384 --trust-remote-code

  - {<<: *k3, name: sglang-k3-gsm8k, engine: sglang, args: --tp 8 --context-length 16384 --trust-remote-code}
