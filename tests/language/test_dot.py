import pytest
import torch
from harness import check, poisoned, relative_error, run
from references.kimi_k3 import dequantize, e8m0_values, fp4_values

import flydsl as fly

FP4, E8M0, FP8 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fn


def assert_product(function, inputs, expected, device, threads=128):
    actual = run(function, *inputs, like=expected.float(), device=device, threads=threads)
    assert relative_error(actual, expected) < 2e-6


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("m", "k", "n", "threads"),
    [
        (16, 16, 8, 32),
        (64, 64, 48, 128),
        (33, 70, 19, 192),
        (16, 512, 1, 256),
        (1, 200, 40, 64),
        (3, 5, 2, 64),
        (20, 384, 3, 64),
    ],
)
def test_matrices_of_any_size(device, dtype, m, k, n, threads):
    a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    assert_product(fly.dot, [a, b], a.double() @ b.double(), device, threads)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 16, 32), (3, 32, 8)),
        ((2, 1, 17, 32), (3, 32, 5)),
        ((5, 16, 64), (64,)),
        ((96,), (2, 96, 24)),
        ((1009,), (1009,)),
    ],
    ids=str,
)
def test_batches_and_vectors_with_an_accumulator(device, a, b):
    a, b = torch.randn(a).bfloat16(), torch.randn(b).bfloat16()
    product = a.double() @ b.double()
    start = torch.randn(product.shape)
    assert_product(fly.dot, [a, b, start], product + start, device)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (FP8, FP8),
        (torch.float8_e5m2, torch.float16),
        (torch.bfloat16, torch.float8_e4m3fnuz),
        (torch.float16, torch.bfloat16),
    ],
)
def test_mixed_types_multiply_exactly(device, left, right):
    a, b = torch.randn(32, 64).to(left), torch.randn(64, 16).to(right)
    assert_product(lambda a, b: a @ b, [a, b], a.double() @ b.double(), device)


def mxfp4(rows, depth, low=120, high=131):
    values = torch.randint(0, 256, (rows, depth // 2), dtype=torch.uint8).view(FP4)
    return values, torch.randint(low, high, (rows, depth // 32), dtype=torch.uint8).view(E8M0)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("m", "k", "n", "threads"),
    [(16, 1024, 1, 128), (32, 384, 2, 64), (48, 128, 16, 128), (5, 96, 9, 64), (16, 640, 1, 256)],
)
def test_mxfp4_weights(device, dtype, m, k, n, threads):
    (w, scales), x = mxfp4(m, k), torch.randn(k, n).to(dtype)
    expected = dequantize(w, scales) @ x.double()
    assert_product(lambda w, s, x: fly.dot(w, x, a_scale=s), [w, scales, x], expected, device, threads)


def test_mxfp4_on_the_right_on_both_sides_and_unscaled(any_device):
    (a, a_scale), (b, b_scale), x = mxfp4(16, 256), mxfp4(24, 256), torch.randn(2, 256).bfloat16()
    expected = x.double() @ dequantize(b, b_scale).T
    assert_product(lambda x, b, s: fly.dot(x, b.T, b_scale=s.T), [x, b, b_scale], expected, any_device)
    expected = dequantize(a, a_scale) @ dequantize(b, b_scale).T
    both = [a, b, a_scale, b_scale]
    assert_product(lambda a, b, s, t: fly.dot(a, b.T, a_scale=s, b_scale=t.T), both, expected, any_device)
    assert_product(lambda a, x: a @ x.T, [a, x], fp4_values(a) @ x.double().T, any_device)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("left", "right"), [(FP4, FP8), (FP8, FP4), (FP8, torch.float8_e5m2), (torch.float8_e4m3fnuz,) * 2], ids=str
)
@pytest.mark.parametrize(("k", "n", "group"), [(256, 24, 32), (1024, 1, 32), (192, 5, 64), (512, 16, 256)])
def test_narrow_types_with_power_of_two_scales(most_devices, left, right, k, n, group):
    def operand(dtype, rows):
        values = mxfp4(rows, k)[0] if dtype is FP4 else torch.randn(rows, k).to(dtype)
        scales = torch.randint(120, 131, (rows, k // group), dtype=torch.uint8).view(E8M0)
        exact = fp4_values(values) if dtype is FP4 else values.double()
        return values, scales, exact * e8m0_values(scales).repeat_interleave(group, 1)

    (a, s, wide_a), (b, t, wide_b) = operand(left, 32), operand(right, n)
    product = wide_a @ wide_b.T
    assert_product(lambda a, b, s, t: fly.dot(a, b.T, a_scale=s, b_scale=t.T), [a, b, s, t], product, most_devices)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("batch", "m", "k", "threads"),
    [(1, 9, 32, 32), (1, 24, 64, 32), (3, 16, 160, 96), (1, 40, 416, 64), (2, 16, 1120, 192)],
)
def test_mxfp4_times_vectors_reads_nothing_past_their_ends(device, dtype, batch, m, k, threads):
    values, scales = mxfp4(batch * m, k + 64)
    x, start = torch.randn(batch, k + 64, 1).to(dtype), torch.randn(batch, m, 1)
    expected = dequantize(values, scales)[:, :k].view(batch, m, k) @ x[:, :k].double() + start
    x[:, k:], scales.view(torch.uint8)[:, k // 32 :] = torch.nan, 255
    w, s = values.view(batch, m, -1)[..., : k // 2], scales.view(batch, m, -1)[..., : k // 32]
    assert_product(lambda w, s, x, c: fly.dot(w, x, c, a_scale=s), [w, s, x[:, :k], start], expected, device, threads)


def test_mxfp4_times_vectors_of_every_magnitude(device):
    """They share a wave, but not their precision."""
    powers = torch.tensor([-95.0, -30, 0, 26, 27, 28, 60, 110]).exp2()[:, None, None]
    values, scales = mxfp4(16, 64, 124, 127)
    x = ((torch.rand(8, 64, 1) + 1) * torch.randn(8, 64, 1).sign() * powers).bfloat16()
    expected = dequantize(values, scales) @ x.double()
    inputs = values, scales, x
    actual = run(lambda w, s, x: fly.dot(w, x, a_scale=s), *inputs, like=expected.float(), device=device, threads=32)
    assert relative_error(actual / powers, expected / powers) < 1e-6


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_scale_byte_means_what_it_should(any_device, dtype):
    """Row i has scale i, and one non-zero value, so each result is one exact product."""
    codes = torch.zeros(256, 64, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256) % 15 + 1
    scales = torch.arange(256).byte()[:, None].repeat(1, 4)
    x = torch.zeros(128, dtype=dtype)
    x[10] = 1
    expected = (fp4_values(codes)[:, 10] * e8m0_values(scales[:, 0])).float()
    inputs = [codes.view(FP4), scales.view(E8M0), x]
    is_scalar = dtype is torch.bfloat16 and not fly.properties(any_device).native_bf16
    threads = 1024 if is_scalar else 128  # or each thread's code is very long
    check(lambda w, s, x: fly.dot(w, x, a_scale=s), *inputs, expected=expected, device=any_device, threads=threads)


def test_f16_times_mxfp4_is_exact_and_infinite_where_the_product_is(any_device):
    """Each result is one product. The last rows' weights overflow as they are scaled."""
    special = torch.tensor([1, -1, 0.5, 1.5, -3, 65504, 2**-24, -(2**-14), torch.inf, -torch.inf, torch.nan])
    x = torch.zeros(64, 64, dtype=torch.float16)
    x[10] = torch.randint(1, 0x7C00, (64,), dtype=torch.int16).view(torch.float16) * torch.randn(64).sign()
    x[10, : len(special)] = special
    codes = torch.zeros(16, 32, dtype=torch.uint8)
    codes[:, 5] = torch.tensor([*range(12), 6, 7, 14, 15])
    scales = torch.tensor([*range(121, 133), 254, 254, 254, 254], dtype=torch.uint8)[:, None].repeat(1, 2)
    weights = (fp4_values(codes)[:, 10] * e8m0_values(scales[:, 0])).double()
    if fly.properties(any_device).native_bf16:  # the others scale the sums
        weights = weights.float()
    expected = (weights.double()[:, None] * x[10].double()).float()
    inputs = codes.view(FP4), scales.view(E8M0), x
    actual = run(lambda w, s, x: fly.dot(w, x, a_scale=s), *inputs, like=expected, device=any_device)
    assert expected[12:, :2].isinf().all()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sampled
@pytest.mark.parametrize(("a_group", "b_group"), [(128, 128), (32, 128), (384, 16), (96, 96)])
def test_fp8_with_float_block_scales(any_device, a_group, b_group):
    a, b = torch.randn(32, 384).to(FP8), torch.randn(384, 10).to(FP8)
    s, t = torch.rand(32, 384 // a_group) + 0.5, torch.rand(384 // b_group, 1) + 0.5
    expected = (a.double() * s.repeat_interleave(a_group, 1)) @ (b.double() * t.repeat_interleave(b_group, 0))
    assert_product(lambda a, b, s, t: fly.dot(a, b, a_scale=s, b_scale=t), [a, b, s, t], expected, any_device)


@fly.kernel
def matmul(a, b, out, M: fly.Constexpr[int], N: fly.Constexpr[int], K: fly.Constexpr[int]):
    rows, columns = fly.block_id(0) * M + fly.arange(M)[:, None], fly.block_id(1) * N + fly.arange(N)
    total = fly.full((M, N), 1.0)
    for start in range(0, a.shape[1], 2 * K):
        for half in fly.static_range(2):
            depth = start + half * K + fly.arange(K)
            total = fly.dot(a[rows, depth], b[depth[:, None], columns], total)
    out[rows, columns] = total


@pytest.mark.parametrize("tile", [(32, 32, 32), (16, 1, 256), (2, 16, 128)], ids=str)
def test_a_loop_of_dots_over_ragged_tensors(device, tile):
    a, b = torch.randn(50, 1000).half().to(device), torch.randn(37, 1000).half().to(device).T
    out = poisoned((50, 37), torch.float32, device)
    matmul[fly.cdiv(50, tile[0]), fly.cdiv(37, tile[1])](a, b, out, *tile)
    assert relative_error(out, a.double() @ b.double() + 1) < 2e-6


@pytest.mark.parametrize("tile", [(16, 1, 256), (2, 16, 128)], ids=str)
def test_partial_sums_are_added_once_after_the_loop(tile):
    a, out = torch.empty(16, 1024).half(), torch.empty(16, 16)
    assert fly.compile(matmul, a, a.T, out, *tile, target="sm_90").mlir.count("gpu.barrier") <= 2


def random_bytes(shape, dtype):
    return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)


BYTE_PAIRS = [
    (torch.int8, torch.int8),
    (torch.uint8, torch.int8),
    (torch.int8, torch.uint8),
    (torch.uint8, torch.uint8),
]


@pytest.mark.parametrize(
    ("types", "m", "k", "n"),
    [(types, *size) for types, size in zip(BYTE_PAIRS, [(32, 128, 24), (19, 70, 33), (16, 512, 1), (64, 64, 64)])],
)
def test_bytes_multiply_into_i32_which_wraps(any_device, types, m, k, n):
    a, b = random_bytes((m, k), types[0]), random_bytes((k, n), types[1])
    start = torch.randint(2**31 - 10**5, 2**31, (m, n), dtype=torch.int32)
    check(fly.dot, a, b, start, expected=(a.long() @ b.long() + start).int(), device=any_device)


@fly.kernel
def staged_product(a, b, out, depth: fly.Constexpr, precision: fly.Constexpr = "exact"):
    rows = fly.arange(64)[:, None]
    total = fly.zeros((64, 64), out.dtype)
    for start in fly.range(0, a.shape[1], depth, stages=3):
        k = start + fly.arange(depth)
        total = fly.dot(a[rows, k], b[rows, k].T, total, precision=precision)
    out[rows, fly.arange(64)] = total


@pytest.mark.parametrize(
    ("types", "sums"), [(BYTE_PAIRS[0], torch.float32), (BYTE_PAIRS[1], torch.int32), (BYTE_PAIRS[3], torch.float32)]
)
def test_staged_bytes_add_up_in_integers_or_floats(device, types, sums):
    a, b = (random_bytes((64, 272), dtype) for dtype in types)
    out = poisoned((64, 64), sums, device)
    staged_product[1](a.to(device), b.to(device), out, 64)
    torch.testing.assert_close(out.cpu(), (a.long() @ b.long().T).to(sums), rtol=0, atol=0)


def test_tf32_keeps_ten_bits_or_more(any_device):
    a, b = torch.randn(2, 64, 104)
    out = poisoned((64, 64), torch.float32, any_device)
    staged_product[1](a.to(any_device), b.to(any_device), out, 32, "tf32")
    assert relative_error(out, a.double() @ b.double().T) < 2**-9
    a, b = a[:20].half().float(), b.T[:, :9].half().float()
    assert_product(lambda a, b: fly.dot(a, b, precision="tf32"), [a, b], a.double() @ b.double(), any_device)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("sm_80", torch.int8, "m16n8k32"),
        ("sm_90", torch.int8, "m64n64k32.s32.s8.s8"),
        ("sm_90", torch.float32, "m64n64k8.f32.tf32.tf32"),
        ("gfx942", torch.float32, "16x16x8_xf32"),
        ("gfx950", torch.int8, "v_mfma_i32_32x32x32_i8"),
    ],
)
def test_bytes_and_tf32_go_to_the_matrix_units(target, dtype, instruction):
    a = torch.empty(64, 256, dtype=dtype)
    assert instruction in fly.compile(staged_product, a, a, torch.empty(64, 64), 64, "tf32", target=target).asm
