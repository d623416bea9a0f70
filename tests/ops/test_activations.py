"""Errors against float64 on activations unlike normal noise. `pytest -rA` prints each beside its tolerance."""

import pytest
import torch

from atom_backend import mla_decode, mla_prefill, sparse_mla
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.prefill.reference import prefill_reference
from atom_backend.ops.sparse.formats import KvFormat, pack, unpack
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.ops.training.reference import sink_attention_reference
from tests.helpers import activations
from tests.helpers.common import ROW_TOLERANCE, assert_attention_close
from tests.ops.decode.batches import ints
from tests.ops.training.cases import differentiate

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def row_errors(out, want):
    return (out.double() - want).norm(dim=-1) / want.norm(dim=-1)


def assert_within_tolerance(got, want):
    error, tolerance = float(row_errors(got[0], want[0]).max()), ROW_TOLERANCE[got[0].dtype]
    print(f"ERROR out {error:.2e}, tolerance {tolerance:.1e}; LSE {float((got[1] - want[1]).abs().max()):.1e}")
    assert error <= tolerance
    assert_attention_close(*got, *want)


def decode(q, k, dtype, kv_dtype=None, **options):
    """Our result and the reference's, for one token whose heads are the rows of `q`."""
    cache = k.to(kv_dtype or dtype).unflatten(0, (-1, 64))
    table = torch.arange(len(cache), dtype=torch.int32, device=k.device)[None]
    call = (q.to(dtype)[None], cache, table, ints([len(k)], k.device))
    return mla_decode(*call, scale=1.0, **options), decode_reference(*call, scale=1.0)


def prefill(q, k, dtype):
    """Likewise for one head, in one split. The values are the keys' first columns."""
    q, k = q.to(dtype)[:, None], k.to(dtype)[:, None]
    call = (q, k, k[..., :128], ints([0, len(q)], k.device), ints([0, len(k)], k.device))
    return mla_prefill(*call, scale=1.0, batch_invariant=True), prefill_reference(*call, scale=1.0)


def sparse(q, k, dtype):
    picks = torch.arange(len(k), dtype=torch.int32, device=k.device)[None]
    call = (q.to(dtype)[None], k.to(dtype)[None], picks)
    return sparse_mla(*call, scale=1.0, batch_invariant=True), sparse_reference(*call, scale=1.0)


WIDTHS = {decode: 576, prefill: 192, sparse: 576}


@pytest.mark.parametrize("kind", activations.KINDS)
@pytest.mark.parametrize("operation", WIDTHS)
def test_float16_on_each_kind_of_activation(device, tier, operation, kind):
    keys = 512 if device.type == "cuda" else 192
    assert_within_tolerance(*operation(*kind(16, keys, WIDTHS[operation], device), FP16))


@pytest.mark.gpu
@pytest.mark.parametrize("operation", WIDTHS)
def test_small_weights_beside_a_dominant_first_token(device, tier, operation):
    q, k = activations.dominant_first_token(16, 131_072, WIDTHS[operation], device)
    assert_within_tolerance(*operation(q, k, FP16, **{"num_splits": 1} if operation is decode else {}))


@pytest.mark.parametrize("operation", WIDTHS)
def test_float16_weights_stay_finite_at_huge_logits(device, tier, operation):
    """Where float32 steps by 4 or more, a max that is lowered to lift the weights may be lowered too far."""
    q, k = activations.noise(16, 64, WIDTHS[operation], device)
    sizes = 2 ** torch.linspace(11, 13, 16, device=device)
    (out, _), (want, _) = operation(q * sizes[:, None], k * 4096, FP16)
    assert row_errors(out, want).max() <= ROW_TOLERANCE[FP16]


def logits_in_steps(step, device):
    """From each tile to the next, row r's logits rise by (r + 1) / 64 of `step`, in nats."""
    q, k = activations.noise(64, 1024, 576, device)
    q[:, -1] = torch.arange(1, 65, device=device) / 64
    k[:, -1] = torch.arange(1024, device=device) // 64 * step
    return q, k


WIDE_OPERATIONS = pytest.mark.parametrize(("operation", "options"), [(decode, {"num_splits": 2}), (sparse, {})])


@pytest.mark.hopper
@WIDE_OPERATIONS
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_rising_logits_in_a_wide_tile(device, operation, options, dtype):
    """The old max serves some tiles and not others, whose weights would overflow float16, or even float32."""
    for step in (0.5, 2, 4, 8, 16, 128, -8):
        assert_within_tolerance(*operation(*logits_in_steps(step, device), dtype, **options))


@pytest.mark.hopper
@WIDE_OPERATIONS
def test_a_row_of_nan_does_not_hide_its_neighbours_rising_logits(device, operation, options):
    q, k = logits_in_steps(16, device)
    q[::5, 0] = torch.nan
    is_real = ~q[:, 0].isnan()
    got, want = operation(q, k, FP16, **options)
    assert_within_tolerance(*([each[:, is_real] for each in result] for result in (got, want)))


@pytest.mark.hopper
@pytest.mark.parametrize("scale", [1.0, -1.0, 0.0])
def test_a_wide_tiles_first_keys_come_after_masked_tiles(device, scale):
    """The second token has no keys at all."""
    q, k = logits_in_steps(2, device)
    picks = torch.arange(1024, dtype=torch.int32, device=device).repeat(2, 1)
    picks[0, :200] = picks[0, 500:700] = picks[1] = -1
    call = (q.to(FP16).repeat(2, 1, 1), k.to(FP16)[None], picks)
    assert_attention_close(*sparse_mla(*call, scale=scale, batch_invariant=True), *sparse_reference(*call, scale=scale))


def test_small_weights_in_the_backward(device):
    """The other keys' gradients are all small, so they are judged apart from the first's."""
    q, k = activations.dominant_first_token(64, 128, 64, device)
    q, k = (each.to(FP16)[None, :, None] for each in (q * 64, k / 64))
    v = torch.randn_like(k)
    v[:, 0] = 0
    call = {"q": q, "k": k, "v": v, "sink": None, "scale": 1.0, "causal": False}
    for names, loss_scale in ((("k", "v"), 1024), (("q",), 64)):
        call["grad_out"] = loss_scale * torch.randn_like(q)
        got, want = differentiate(call), differentiate(call, sink_attention_reference, torch.float64)
        for name in names:
            error = float(row_errors(got[name][:, 1:, :, :-1].flatten(), want[name][:, 1:, :, :-1].flatten()))
            print(f"ERROR gradient of {name} {error:.2e}, tolerance {ROW_TOLERANCE[FP16]:.1e}")
            assert error <= ROW_TOLERANCE[FP16]


def long_values_with_mean(rows, width, device):
    """Two thirds of the way, one key moves the rows' max, so that what was summed before must shrink."""
    q, k = activations.values_with_mean(rows, 2**20, width, device)
    q[:, -1], k[:, -1], k[700_000, -1] = 1, 0, 12
    return q, k


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_dtype"), [(16, FP8), (64, FP8), (16, FP16), (64, FP16)], ids=str)
def test_million_values_with_a_mean_in_decode(device, tier, heads, kv_dtype):
    assert_within_tolerance(*decode(*long_values_with_mean(heads, 576, device), FP16, kv_dtype, num_splits=1))


@pytest.mark.gpu
def test_million_values_with_a_mean_in_prefill(device, tier):
    assert_within_tolerance(*prefill(*long_values_with_mean(16, 192, device), FP16))


@pytest.mark.parametrize(("heads", "batch_invariant"), [(16, False), (64, False), (16, True)])
def test_large_queries_over_an_fp8_cache(device, tier, heads, batch_invariant):
    """Some rows are large in a column whose keys are 0, and one is large throughout. The others keep their bits."""
    q, k = activations.noise(heads, 2560 if device.type == "cuda" else 128, 576, device)
    k[:, 77] = 0
    (before, _), _ = decode(q, k, BF16, FP8, batch_invariant=batch_invariant)
    q[1, 77], q[6, 77], q[-1, 77] = 2e4, -1e6, 3e7
    q[3] *= 1e6
    got, want = decode(q, k, BF16, FP8, batch_invariant=batch_invariant)
    assert_within_tolerance(got, want)
    if batch_invariant:
        assert torch.equal(got[0][0, 7:-1], before[0, 7:-1])


def flashmla(q, cache, picks):
    """vLLM's kernel. Without a GPU, float64 on the keys as it widens them: it rounds a scale, and then the product."""
    if q.is_cuda:
        kernels = pytest.importorskip("vllm.v1.attention.ops.flashmla")
        arguments = (q[:, None], cache.unsqueeze(2), None, None, 512, kernels.get_mla_metadata()[0])
        out, lse = kernels.flash_mla_with_kvcache(
            *arguments, softmax_scale=1.0, is_fp8_kvcache=True, indices=picks[:, None]
        )
        return out[:, 0], lse[..., 0]
    cache = cache.clone()
    scales = cache[..., 512:528].view(torch.float32)
    scales.copy_(scales.bfloat16())
    keys = unpack(cache, KvFormat.DEEPSEEK_V32, torch.arange(cache.shape[0] * cache.shape[1])).bfloat16()
    out, lse = sparse_reference(q, keys[None], picks, scale=1.0)
    return out.bfloat16(), lse


@pytest.mark.parametrize("kind", [activations.large_logits, activations.outlier_channels, activations.trained])
@pytest.mark.parametrize("heads", [64, pytest.param(128, marks=pytest.mark.hopper)])
def test_packed_v32_is_as_exact_as_flashmla(device, tier, heads, kind):
    """Tiles of 64 heads round each scaled key to bfloat16. One row's error is chance, so all rows' are compared."""
    tokens, keys = (64, 512) if device.type == "cuda" else (8, 64)
    q, k = kind(tokens * heads, keys, 576, device)
    q, cache = q.to(BF16).view(tokens, heads, 576), pack(k.unflatten(0, (-1, 64)), KvFormat.DEEPSEEK_V32)
    picks = torch.arange(keys, dtype=torch.int32, device=device).repeat(tokens, 1)
    want, want_lse = sparse_reference(q, cache, picks, scale=1.0, kv_format="deepseek_v32")

    def errors(who, out, lse):
        of_out, of_lse = row_errors(out, want), (lse - want_lse).abs()
        means = float(of_out.mean()), float(of_lse.mean())
        print(f"ERROR {who}: out mean {means[0]:.2e} worst {of_out.max():.2e}", end="")
        print(f", tolerance {ROW_TOLERANCE[BF16]:.1e}; LSE mean {means[1]:.1e} worst {of_lse.max():.1e}")
        return torch.tensor(means)

    ours = errors("ours", *sparse_mla(q, cache, picks, scale=1.0, kv_format="deepseek_v32", batch_invariant=True))
    assert (ours <= errors("FlashMLA", *flashmla(q, cache, picks))).all()
