# Small random models in SGLang, with atom and with a stock backend. See docs/accuracy.md.
format: atom-accuracy/1

shared:
  - &plain --sampling-backend pytorch --grammar-backend none --chunked-prefill-size 2048
  - &dense [*plain, --max-total-tokens 100000 --max-running-requests 32]
  - &quick [*dense, --cuda-graph-bs-decode 1 4 24 --cuda-graph-bs-prefill 32 128 256]
  - &triton [*quick, --attention-backend triton]
  - &sparse_with_graphs
    - *plain
    - --context-length 16384 --max-total-tokens 65536 --max-running-requests 8
    - --cuda-graph-bs-decode 2 8 --tool-call-parser deepseekv32
  - &sparse [*sparse_with_graphs, --disable-prefill-cuda-graph]
  - &eagle >-
    --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 4
  - &v3
    engine: sglang
    task: parity
    level: nightly
    model: random:v3
    threshold: 1.25
    # SGLang expands prefixes of 8k tokens or more, in chunks of 128k. These make it do so for the short ones here.
    env: {SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD: 1024, SGLANG_MAX_KV_CHUNK_CAPACITY: 4096}
    parity: {stock_args: *triton}
  - &sparse_case
    engine: sglang
    task: parity
    level: nightly
    threshold: 2
    env: &sparse_env
      SGLANG_DSV4_FP4_EXPERTS: 0  # the weights are bfloat16
      SGLANG_OPT_FP8_WO_A_GEMM: 0
      SGLANG_JIT_DEEPGEMM_PRECOMPILE: 0
      SGLANG_OPT_DEEPGEMM_HC_PRENORM: 0  # which V4 would compile for each of many batch sizes
      SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD: 0
  - &long_prompts
    prompt_lengths: [40, 700, 2500, 4200, 6500, 8000, 9001, 12000]
    random_requests: 40
    requests_per_prefix: 4  # a batch holds eight

cases:
  - {<<: *v3, name: sglang-v3-quick, level: pr, args: *quick}
  - {<<: *v3, name: sglang-v3, level: main, args: *dense}

  - <<: *v3
    name: sglang-v3-fp8
    level: main
    args: [*quick, --kv-cache-dtype fp8_e4m3]
    parity: {stock_args: [*triton, --kv-cache-dtype fp8_e4m3]}

  - <<: *v3
    name: sglang-v3-own-draft
    level: main
    args: [*quick, *eagle, "--speculative-draft-model-path {model}/sglang-draft"]
    parity: {stock_args: *triton, min_draft_acceptance: 0.5}

  - <<: *v3
    name: sglang-v3-mtp-page64
    args:
      - [*quick, *eagle, --page-size 64]
      - --speculative-draft-model-path {model}/sglang-mtp --speculative-draft-load-format dummy
    parity: {stock_args: *triton, min_draft_acceptance: 0}

  - <<: *v3
    name: sglang-v3-compile
    # Every decode step replays a compiled graph. SGLang's own mode would spend minutes tuning matrix products.
    args: [*dense, --enable-torch-compile --cuda-graph-bs-decode 4 32 --cuda-graph-bs-prefill 32 128 256]
    env: {SGLANG_TORCH_COMPILE_MODE: default}

  - <<: *v3
    name: sglang-v3-dcp2
    ranks: 2
    args: [*dense, --cuda-graph-bs-decode 1 4 24 --tp-size 2 --dcp-size 2 --dcp-comm-backend ag_rs]

  - <<: *v3
    name: sglang-v3-our-decode
    args: [*triton, --decode-attention-backend atom --page-size 16]
    parity: {stock_args: *triton, only_our_kernels: false}

  - <<: *v3
    name: sglang-v3-our-prefill
    args: [*triton, --prefill-attention-backend atom]
    parity: {stock_args: *triton, only_our_kernels: false}

  - <<: *sparse_case
    name: sglang-v32
    level: pr
    model: random:v32
    args: *sparse
    parity: {<<: *long_prompts, stock_args: &flashmla [*sparse, --dsa-decode-backend flashmla_sparse]}

  - <<: *sparse_case
    name: sglang-v32-tp2
    level: main
    model: random:v32
    ranks: 2
    args: [*sparse, --tp-size 2]
    parity: {<<: *long_prompts, stock_args: *flashmla, sharded_prefill: true}

  - <<: *sparse_case
    name: sglang-v32-tp2-graphs
    model: random:v32
    ranks: 2
    args: [*sparse_with_graphs, --cuda-graph-bs-prefill 256 2048 --tp-size 2]
    parity: {<<: *long_prompts, stock_args: *flashmla, sharded_prefill: true}

  - <<: *sparse_case
    name: sglang-v32-dp2
    model: random:v32
    ranks: 2
    args: [*sparse, --tp-size 2 --attn-dp-size 2]
    parity: {<<: *long_prompts, stock_args: *flashmla}

  - <<: *sparse_case
    name: sglang-v32-dp2-ep2
    model: random:v32-moe
    ranks: 2
    args: [*sparse, --tp-size 2 --attn-dp-size 2 --ep-size 2]
    parity: {<<: *long_prompts, stock_args: *flashmla}

  - <<: *sparse_case
    name: sglang-v32-cp2
    model: random:v32
    ranks: 2
    args: [*sparse, &prefill_cp --tp-size 2 --enable-prefill-cp --cp-strategy interleave]
    parity: {<<: *long_prompts, stock_args: *flashmla}

  - <<: *sparse_case
    name: sglang-v32-eagle
    model: random:v32
    args: [*sparse, *eagle]
    parity: {<<: *long_prompts, stock_args: *flashmla, min_draft_acceptance: 0}

  - <<: *sparse_case
    name: sglang-glm-packed
    model: random:glm
    args: [*sparse, --kv-cache-dtype fp8_e4m3]
    parity: *long_prompts

  - <<: *sparse_case
    name: sglang-v4
    level: main
    model: random:v4-h64
    args: &v4 [*sparse, --swa-full-tokens-ratio 0.5 --kv-cache-dtype fp8_e4m3]
    parity: *long_prompts

  - <<: *sparse_case
    name: sglang-v4-tp2
    level: main
    model: random:v4-h64
    ranks: 2
    # On two ranks, only long chunks late in a prompt are worth sharding.
    args: [*v4, --chunked-prefill-size 4096 --tp-size 2]
    parity:
      <<: *long_prompts
      prompt_lengths: [40, 700, 2500, 4200, 8000, 9001, 12000, 14400]
      stock_args: [*v4, --chunked-prefill-size 4096]
      sharded_prefill: true

  - <<: *sparse_case
    name: sglang-v4-cp2
    model: random:v4-h64
    ranks: 2
    args: [*v4, *prefill_cp]
    parity: {<<: *long_prompts, stock_args: *v4}

  - <<: *sparse_case
    name: sglang-v4-eagle
    model: random:v4-h64
    args: [*v4, *eagle]
    parity: {<<: *long_prompts, stock_args: *v4, min_draft_acceptance: 0}

  - <<: *sparse_case
    name: sglang-v4-dspark
    model: random:v4-h64-dspark
    args: [*v4, --speculative-algorithm DSPARK]
    parity: {<<: *long_prompts, stock_args: *v4, min_draft_acceptance: 0}

  - <<: *sparse_case
    name: sglang-v41
    model: random:v41
    # Bounded replay is an approximation, which the judge's prefill does not make.
    args: [*v4, --no-enable-decoder-swa-bounded-replay]
    # SGLang would warm up a kernel that V4.1 never runs, and which has no form of this width without DeepGEMM.
    env: {<<: *sparse_env, SGLANG_OPT_USE_TILELANG_MHC_PRE: 0}
    parity: {<<: *long_prompts, only_our_kernels: false}  # the top-k is SGLang's

  - <<: *sparse_case
    name: sglang-glm53
    model: random:glm53
    args: &glm53 [*sparse, --disable-radix-cache]
    parity:
      <<: *long_prompts
      stock_args: [*glm53, --kv-cache-dtype bfloat16 --dsa-prefill-backend tilelang --dsa-decode-backend tilelang]
      prefix_reuse: false
      only_our_kernels: false  # the top-k is SGLang's

  - <<: *sparse_case
    name: sglang-hy4
    model: random:hy4
    args: *sparse
    parity: *long_prompts
