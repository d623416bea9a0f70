# Small random models in vLLM, with atom and with the backend that vLLM picks. See docs/accuracy.md.
format: atom-accuracy/1

shared:
  - &dense >-
    --gpu-memory-utilization 0.04 --kv-cache-memory-bytes 400000000 --max-num-batched-tokens 2048
  - &sparse >-
    --gpu-memory-utilization 0.06 --kv-cache-memory-bytes 600000000 --max-num-batched-tokens 2048
    --max-model-len 16384 --max-num-seqs 8 --tokenizer-mode hf --kernel-config '{"enable_jit_warmup": false}'
  # Graphs for decode without torch.compile, which starts sooner.
  - &uncompiled >-
    --compilation-config '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'
  - &quick [*dense, *uncompiled, --max-num-seqs 32]
  - &mtp >-
    --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
  - &vllm
    engine: vllm
    task: parity
    level: nightly
    env: {VLLM_USE_FLASHINFER_SAMPLER: 0}
  - &v3 {<<: *vllm, model: random:v3, threshold: 1.25}
  - &long_prompts
    prompt_lengths: [40, 700, 2500, 4200, 6500, 8000, 9001, 12000]
    random_requests: 40
    requests_per_prefix: 4  # a batch holds eight

cases:
  - {<<: *v3, name: vllm-v3-quick, level: pr, args: *quick}
  - {<<: *v3, name: vllm-v3, level: main, args: *dense}
  - {<<: *v3, name: vllm-v3-fp8, level: main, args: [*quick, --kv-cache-dtype fp8]}

  - <<: *v3
    name: vllm-v3-fp8-queries
    args: [*quick, --kv-cache-dtype fp8]
    env: {VLLM_USE_FLASHINFER_SAMPLER: 0, ATOM_FP8_QUERIES: 1}

  - <<: *v3
    name: vllm-v3-own-draft
    level: main
    args:
      - *quick
      - >-
        --speculative-config '{"method": "draft_model", "model": "{model}/vllm-draft", "num_speculative_tokens": 3}'
    parity: {stock_args: *quick, min_draft_acceptance: 0.5}

  - <<: *v3
    name: vllm-v3-mtp
    args: [*quick, *mtp]
    parity: {stock_args: *quick, min_draft_acceptance: 0}

  - <<: *v3
    name: vllm-v3-ngram
    args:
      - *quick
      - >-
        --speculative-config
        '{"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3, "num_speculative_tokens": 3}'
    parity: {stock_args: *quick, min_draft_acceptance: 0}

  - <<: *v3
    name: vllm-v3-overlap
    ranks: 2
    args:
      - [*quick, --tensor-parallel-size 2]
      - --enable-dbo --dbo-decode-token-threshold 8 --dbo-prefill-token-threshold 64
    parity: {stock_args: *quick}

  - <<: *v3
    name: vllm-v3-stock-prefill
    args: [*quick, --attention-config, '{"mla_prefill_backend": "FLASH_ATTN"}']
    parity: {only_our_kernels: false}

  - <<: *v3
    name: vllm-kimi-fp8
    model: random:kimi
    env: {VLLM_USE_FLASHINFER_SAMPLER: 0, VLLM_KIMI_K3_GEMM_AR: 0}  # one rank has no use for that CuTe kernel
    args: [*quick, --kv-cache-dtype fp8 --enable-prefix-caching --kernel-config, '{"enable_jit_warmup": false}']
    # Before Blackwell, stock has no prefill for Kimi over an fp8 cache. It serves the same weights as DeepSeek V3.
    parity: {stock_args: [*quick, --kv-cache-dtype fp8, "--hf-config-path {model}/as-v3"]}

  - <<: *vllm
    name: vllm-v32
    level: pr
    model: random:v32
    threshold: 2
    args: [*sparse, *uncompiled]
    parity: *long_prompts

  - <<: *vllm
    name: vllm-v32-fp8
    level: main
    model: random:v32
    threshold: 2
    args: [*sparse, *uncompiled, --kv-cache-dtype fp8]
    parity: *long_prompts

  - <<: *vllm
    name: vllm-v32-tp2
    level: main
    model: random:v32
    threshold: 2
    ranks: 2
    args: [*sparse, *uncompiled, --tensor-parallel-size 2]
    parity: {<<: *long_prompts, stock_args: [*sparse, *uncompiled], sharded_prefill: true}

  - <<: *vllm
    name: vllm-v32-dcp2
    model: random:v32
    threshold: 2
    ranks: 2
    args:
      - [*sparse, *uncompiled, --tensor-parallel-size 2]
      - --decode-context-parallel-size 2 --dcp-comm-backend ag_rs
    env: &over_nccl  # ranks that share a GPU exchange over NCCL
      {VLLM_USE_FLASHINFER_SAMPLER: 0, VLLM_USE_DIRECT_DCP_Q_GATHER: 0, VLLM_USE_DIRECT_DCP_KV_GATHER: 0}
    parity: {<<: *long_prompts, stock_args: [*sparse, *uncompiled]}

  - <<: *v3
    name: vllm-v3-dcp2-mtp
    ranks: 2
    args:
      - [*quick, *mtp, --tensor-parallel-size 2]
      - --decode-context-parallel-size 2 --dcp-comm-backend ag_rs
    env: *over_nccl
    parity: {stock_args: *quick, min_draft_acceptance: 0}

  - <<: *vllm
    name: vllm-v32-pcp2
    model: random:v32
    threshold: 2
    ranks: 2
    args: [*sparse, *uncompiled, --prefill-context-parallel-size 2]
    parity: {<<: *long_prompts, stock_args: [*sparse, *uncompiled]}

  - <<: *vllm
    name: vllm-v32-pcp2-dcp2
    model: random:v32
    threshold: 2
    ranks: 2
    args:
      - &packed [*sparse, *uncompiled, --kv-cache-dtype fp8_ds_mla]
      - --prefill-context-parallel-size 2 --decode-context-parallel-size 2 --dcp-comm-backend ag_rs
    env: *over_nccl
    parity: {<<: *long_prompts, stock_args: *packed}

  - <<: *vllm
    name: vllm-v32-mtp
    model: random:v32
    threshold: 2
    args: [*sparse, *uncompiled, *mtp]
    parity: {<<: *long_prompts, stock_args: [*sparse, *uncompiled], min_draft_acceptance: 0}

  - <<: *vllm
    name: vllm-glm-packed
    model: random:glm
    threshold: 2
    args: [*sparse, --kv-cache-dtype fp8_ds_mla]
    parity: *long_prompts

  - <<: *vllm
    name: vllm-v4
    level: main
    model: random:v4
    threshold: 2
    args: &v4 [*sparse, *uncompiled, --block-size 256 --kv-cache-dtype fp8]
    parity: *long_prompts

  - <<: *vllm
    name: vllm-v4-tp2
    level: main
    model: random:v4
    threshold: 2
    ranks: 2
    # On two ranks, only long chunks late in a prompt are worth sharding.
    args: [*v4, --max-num-batched-tokens 4096 --tensor-parallel-size 2]
    parity:
      <<: *long_prompts
      prompt_lengths: [40, 700, 2500, 4200, 8000, 9001, 12000, 14400]
      stock_args: [*v4, --max-num-batched-tokens 4096]
      sharded_prefill: true

  - <<: *vllm
    name: vllm-v4-mtp
    model: random:v4
    threshold: 2
    args: [*v4, *mtp]
    parity: {<<: *long_prompts, stock_args: *v4, min_draft_acceptance: 0}

  - <<: *vllm
    name: vllm-v4-dspark
    model: random:v4-dspark
    threshold: 2
    args: [*v4, --speculative-config, '{"method": "dspark", "num_speculative_tokens": 5}']
    parity: {<<: *long_prompts, stock_args: *v4, min_draft_acceptance: 0}

  - <<: *vllm
    name: vllm-v41
    model: random:v41
    threshold: 2
    # Bounded replay is an approximation, which random weights do not bear.
    args: [*sparse, *uncompiled, --block-size 64 --kv-cache-dtype fp8 --language-model-only --no-swa-bounded-replay]
    parity: {<<: *long_prompts, only_our_kernels: false}  # the candidates' top-k is vLLM's

  - <<: *vllm
    name: vllm-glm53
    model: random:glm53
    threshold: 2
    # Without its JIT warm-up, vLLM reserves no workspace for the linear attention, on any backend. At this length the
    # indexer's is large enough for both.
    args: [*sparse, *uncompiled, --language-model-only --max-model-len 32768]
    parity: {<<: *long_prompts, prefix_reuse: false}  # its linear attention keeps few states

  - <<: *vllm
    name: vllm-hy4
    model: random:hy4
    threshold: 2
    args: [*sparse, *uncompiled]
    parity: *long_prompts
