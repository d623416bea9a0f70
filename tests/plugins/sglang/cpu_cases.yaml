format: atom-accuracy/1
shared:
  - &cpu >-
    --device cpu --max-total-tokens 4096 --context-length 512 --max-running-requests 4 --chunked-prefill-size 64
    --cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled --skip-server-warmup
    --sampling-backend pytorch --grammar-backend none --sleep-on-idle
  - &tiny
    level: pr
    engine: sglang
    model: random:v3-tiny
    args: *cpu
    env:
      SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: 0
      SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD: 32
      SGLANG_MAX_KV_CHUNK_CAPACITY: 80
cases:
  - <<: *tiny
    name: parity
    task: parity
    threshold: 20  # an error over so few tokens is noisy
    parity:
      stock_args: [*cpu, --attention-backend triton]
      prompt_lengths: [190]  # three splits
      prefix_reuse: false
      new_tokens: 2
      random_requests: 0
  - <<: *tiny
    name: gsm8k
    task: lm-eval
    threshold: 0.7
    lm_eval: {fewshot: 0, max_new_tokens: 1}
