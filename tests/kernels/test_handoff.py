import copy
import dataclasses
import functools
import io

import pytest
import torch
from harness import relative_error
from references import kimi_k3 as reference
from references.mxfp4_experts import preshuffled, random_experts, typed
from torch.profiler import ProfilerActivity, profile

import flydsl as fly
from flydsl import kernels
from flydsl.kernels.kimi_k3.result import result_of

E = 896
K = 16
D = 3584
INNER = 384
NARROW = 64
SEPARATED, INTERLEAVED = kernels.KimiK3MXFP4W13Layout


class Model:
    """Full-size weights. Only the experts that are used get filled, which leaves the rest untouched on the CPU."""

    def __init__(self, device):
        shapes = [(2 * INNER, D // 2), (D, INNER // 2), (2 * INNER, D // 32), (D, 16)]
        self.storage = [torch.empty(E, *shape, dtype=torch.uint8, device=device) for shape in shapes]
        self.weights = typed(*self.storage)
        self.device = device

    def store(self, ids, plain):
        for tensor, part in zip(self.storage, preshuffled(plain)):
            tensor[ids] = part

    def fill(self, ids):
        plain = random_experts(len(ids), device=self.device)
        self.store(ids, plain)
        return plain

    def request(self):
        x = torch.randn(1, D).bfloat16()
        logits = torch.randn(1, E)
        bias = (torch.randn(E) / 100).bfloat16()
        logits[0, [0, -1]] = 9  # the first expert and the last
        inputs = (tensor.to(self.device) for tensor in (x, logits, bias))
        return kernels.KimiK3MXFP4ExpertRequest(*inputs, *self.weights, 4.0, 25.0, SEPARATED)

    def expected(self, request):
        weights, ids = reference.route(request.router_logits[0], request.correction_bias)
        return weights, ids, reference.experts(request.hidden_states[0], weights, *self.fill(ids))


@functools.cache
def usual_call(device):
    """A request and what it should give. The reference is slow, so the tests and the emulated targets share one."""
    model = Model(device)
    request = model.request()
    return request, model.expected(request)


@functools.cache
def interleaved_call(device):
    """A request for the A8W4 mode, and the plain weights of the experts that it picks."""
    model = Model(device)
    request = dataclasses.replace(model.request(), w13_layout=INTERLEAVED)
    _, ids = reference.route(request.router_logits[0], request.correction_bias)
    plain = random_experts(K, device=device)
    interleaved = [part.unflatten(1, (2, -1, 16)).transpose(1, 2).flatten(1, 3) for part in plain[:2]]
    model.store(ids, [*interleaved, *plain[2:]])
    return request, plain


@functools.cache
def expected_in_mxfp8(device, dtype):
    request, plain = interleaved_call(device)
    weights, _ = reference.route(request.router_logits[0], request.correction_bias)
    return reference.experts_in_mxfp8(request.hidden_states[0], weights, *plain, dtype)


@functools.cache
def narrow_weights(device):
    """For the ops, which unlike the public functions take any widths."""
    w1, w2, w1_scale, w2_scale = preshuffled(random_experts(E, NARROW, 32, device))
    return w1, w2, w1_scale.flatten(0, 1), w2_scale.flatten(0, 1)


def assert_matches(result, expected):
    weights, ids, out = expected
    assert torch.equal(result.expert_ids[0].long(), ids)
    torch.testing.assert_close(result.routing_weights[0].double(), weights, rtol=2e-6, atol=0)
    assert result.expert_output.shape == (1, D) and relative_error(result.expert_output[0], out) < 4e-3


def test_scores_that_underflow_weigh_nothing(device):
    x = torch.randn(1, NARROW, device=device).bfloat16()
    logits = torch.randn(1, E, device=device)
    bias = torch.zeros(E, device=device).bfloat16()
    logits[0, :K] = -90
    bias[:K] = 2
    packed = torch.ops.flydsl.kimi_k3_mxfp4_expert_handoff(x, logits, bias, *narrow_weights(device))
    result = result_of(*packed, kernels.kimi_k3_mxfp4_expert_mode())
    assert result.expert_ids[0].tolist() == list(range(K))
    assert not result.routing_weights.any() and not result.expert_output.any()


def test_matches_float64_and_the_separate_operators_bit_for_bit(bf16_device):
    request, expected = usual_call(bf16_device)
    result = kernels.kimi_k3_mxfp4_expert_handoff(request)
    assert_matches(result, expected)
    assert (result.activation_dtype, result.w13_layout) == (torch.bfloat16, SEPARATED)

    routing = kernels.kimi_k3_b1_route_sort(request.router_logits, request.correction_bias, model_dim=D)
    sorting = (
        result.stage1_sorted_token_ids,
        result.stage1_sorted_weights,
        result.sorted_expert_ids,
        result.num_valid_ids,
    )
    assert all(map(torch.equal, routing[2:], sorting))
    weights = request.w1, request.w2, request.w1_scale, request.w2_scale
    again = kernels.kimi_k3_mxfp4_expert_stages(request.hidden_states, *routing[:2], *weights, w13_layout=SEPARATED)
    assert torch.equal(again, result.expert_output)


@pytest.mark.sweep
def test_the_atomic_reduction(device):
    request, (_, _, expected) = usual_call(device)
    out = kernels.kimi_k3_mxfp4_expert_handoff(request, reduction="atomic").expert_output
    assert relative_error(out[0], expected) < 8e-3  # each of the 16 additions rounds to bf16


def test_the_a8w4_mode(bf16_device, monkeypatch):
    monkeypatch.setenv("AITER_SITUV2_A8W4", "1")
    request, _ = interleaved_call(bf16_device)
    fp8 = torch.float8_e4m3fnuz if fly.target_of(bf16_device) == "gfx942" else torch.float8_e4m3fn
    expected = expected_in_mxfp8(bf16_device, fp8)
    result = kernels.kimi_k3_mxfp4_expert_handoff(request)
    assert relative_error(result.expert_output[0], expected) < 4e-3
    assert (result.activation_dtype, result.w13_layout) == (torch.float8_e4m3fn, INTERLEAVED)
    with pytest.raises(NotImplementedError, match="the A8W4 mode needs w13_layout"):
        marked = {name: tagged(getattr(request, name), is_shuffled=True) for name in ("w1", "w2")}
        kernels.kimi_k3_mxfp4_expert_handoff(dataclasses.replace(request, **marked, w13_layout=None))


@pytest.fixture(scope="module")
def request_():
    return Model(torch.device("cpu")).request()


def tagged(tensor, **attributes):
    tensor = tensor.detach()
    vars(tensor).update(attributes)
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: {"hidden_states": r.hidden_states.repeat(2, 1)}, r"hidden_states must have shape \(1, 3584\)"),
        (lambda r: {"router_logits": r.router_logits.half()}, "router_logits must be torch.float32"),
        (lambda r: {"correction_bias": r.correction_bias.float()}, "correction_bias must be torch.bfloat16"),
        (lambda r: {"situ_beta": 1.0}, "situ_beta"),
        (lambda r: {"w1": r.w1.view(torch.uint8)}, "w1 must be torch.float4_e2m1fn_x2"),
        (lambda r: {"w2_scale": r.w2_scale[:, :12]}, r"w2_scale must have shape \(3211264, 16\)"),
        (lambda r: {"w13_layout": None}, "w1 must be preshuffled"),
        (lambda r: {"w13_layout": None, "w1": tagged(r.w1, is_shuffled=True)}, "w2 must be preshuffled"),
        (lambda r: {"w2": tagged(r.w2, is_shuffled=False)}, "w2 must be preshuffled"),
        (lambda r: {"w13_layout": INTERLEAVED}, "w13_layout must be 'gate_up_separated_preshuffled'"),
        (lambda r: {"w1": tagged(r.w1, kimi_k3_w13_layout=INTERLEAVED.value)}, "w1.kimi_k3_w13_layout must be"),
    ],
)
def test_a_refusal_names_its_rule(request_, change, message):
    changed = dataclasses.replace(request_, **change(request_))
    assert not kernels.supports_kimi_k3_mxfp4_expert_handoff(changed)
    with pytest.raises(NotImplementedError, match=message):
        kernels.kimi_k3_mxfp4_expert_handoff(changed)


def test_the_layout_comes_from_attributes_or_from_the_request(request_):
    w1 = tagged(request_.w1, is_shuffled=True, kimi_k3_w13_layout=SEPARATED)
    w2 = tagged(request_.w2, is_shuffled=True)
    assert kernels.supports_kimi_k3_mxfp4_expert_handoff(dataclasses.replace(request_, w1=w1, w2=w2, w13_layout=None))
    parameters = {"w1": torch.nn.Parameter(w1, False), "w2": torch.nn.Parameter(w2, False)}
    assert not kernels.supports_kimi_k3_mxfp4_expert_handoff(
        dataclasses.replace(request_, **parameters, w13_layout=None)
    )
    assert kernels.supports_kimi_k3_mxfp4_expert_handoff(
        dataclasses.replace(request_, **parameters, w13_layout=SEPARATED.value)
    )


def test_the_environment_is_read_on_every_call(request_, monkeypatch):
    assert dataclasses.astuple(kernels.kimi_k3_mxfp4_expert_mode()) == (torch.bfloat16, "separated", SEPARATED)
    monkeypatch.setenv("AITER_SITUV2_A8W4", "1")
    assert dataclasses.astuple(kernels.kimi_k3_mxfp4_expert_mode()) == (torch.float8_e4m3fn, "interleave", INTERLEAVED)
    assert not kernels.supports_kimi_k3_mxfp4_expert_handoff(request_)
    monkeypatch.setenv("AITER_SITUV2_A8W4", "true")
    assert kernels.supports_kimi_k3_mxfp4_expert_handoff(request_)
    monkeypatch.setenv("AITER_DISABLE", "1")
    with pytest.raises(NotImplementedError, match="AITER_DISABLE"):
        kernels.kimi_k3_mxfp4_expert_handoff(request_)


@pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.sweep), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiles_whole_and_allocates_only_its_outputs(place):
    request, expected = usual_call(torch.device(place))
    compiled = torch.compile(kernels.kimi_k3_mxfp4_expert_handoff, fullgraph=True)
    assert_matches(compiled(request), expected)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        fly.explain(compiled, request)  # which leaves out only the launches
    usage = [max(event.self_cpu_memory_usage, event.self_device_memory_usage, 0) for event in run.events()]
    assert 0 < sum(usage) < 32 << 10 and not any("copy" in event.name for event in run.events())


def test_is_traced_whole_and_reaches_its_kernels(request_):
    compiled = torch.compile(kernels.kimi_k3_mxfp4_expert_handoff, fullgraph=True, backend="eager")
    assert [decision.operator for decision in fly.explain(compiled, request_)] == ["flydsl::fused_moe"]


def saved_and_loaded(result):
    torch.save(dataclasses.asdict(result), file := io.BytesIO())
    return kernels.KimiK3MXFP4ExpertResult(**torch.load(io.BytesIO(file.getvalue()), weights_only=False))


@pytest.mark.parametrize("passed", [copy.copy, copy.deepcopy, dataclasses.replace, saved_and_loaded])
def test_a_result_whose_routing_was_not_read_is_a_whole_dataclass(passed):
    integers = torch.arange(546, dtype=torch.int32)
    floats = torch.arange(528.0)
    result = passed(result_of(integers, floats, torch.ones(1, D), kernels.kimi_k3_mxfp4_expert_mode()))
    *routing, _, _, layout = dataclasses.astuple(result)
    assert [tuple(each.shape) for each in routing] == [(1, K), (1, K), (512,), (512,), (K,), (2,)]
    assert all(each.stride() == torch.empty(each.shape).stride() for each in routing) and "expert_ids" in dir(result)
    for whole in (integers, floats):
        assert torch.equal(torch.cat([each.flatten() for each in routing if each.dtype == whole.dtype]), whole)
    assert result.expert_ids is result.expert_ids and layout == SEPARATED and not hasattr(result, "ids")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.num_valid_ids = None


def test_compiled_code_reads_an_eager_result():
    packed = torch.ones(546, dtype=torch.int32), torch.ones(528)
    result = result_of(*packed, torch.ones(1, D), kernels.kimi_k3_mxfp4_expert_mode())
    total = torch.compile(lambda r: (r.expert_ids + r.routing_weights).sum(), fullgraph=True, backend="eager")
    assert total(result) == 2 * K


@pytest.mark.sweep_unless_on("sm_90")
def test_the_ops_pass_opcheck(device):
    """On narrow experts, as opcheck makes many copies of its arguments."""
    weights = narrow_weights(device)
    x, logits, bias = (torch.randn(shape, device=device) for shape in ((1, NARROW), (1, E), (E,)))
    routing = kernels.kimi_k3_b1_route_sort(logits, bias.bfloat16(), model_dim=2)[:2]
    for op, inputs in (("handoff", (logits, bias.bfloat16())), ("stages", routing)):
        overload = getattr(torch.ops.flydsl, f"kimi_k3_mxfp4_expert_{op}").default
        assert set(torch.library.opcheck(overload, (x.bfloat16(), *inputs, *weights)).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_graph_of_dependent_calls_replays_with_changed_inputs():
    model = Model(torch.device("cuda"))
    plain = model.fill(torch.arange(E))
    first = model.request()
    second = model.request()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        middle = kernels.kimi_k3_mxfp4_expert_handoff(first).expert_output
        result = kernels.kimi_k3_mxfp4_expert_handoff(dataclasses.replace(second, hidden_states=middle))
    for _ in range(20):
        for tensor in (first.hidden_states, first.router_logits, second.router_logits):
            tensor.normal_()
        graph.replay()
        for request, x, out in ((first, first.hidden_states, middle), (second, middle, result.expert_output)):
            weights, ids = reference.route(request.router_logits[0], request.correction_bias)
            assert relative_error(out[0], reference.experts(x[0], weights, *(part[ids] for part in plain))) < 4e-3
        before = result.expert_output.clone()
        graph.replay()
        assert torch.equal(result.expert_output, before)


@pytest.mark.gpu
def test_warm_eager_calls_follow_their_layers_and_keep_their_checks(monkeypatch):
    models = [Model(torch.device("cuda")) for _ in range(2)]
    requests = [model.request() for model in models]
    expected = [model.expected(request) for model, request in zip(models, requests)]
    for turn in range(8):
        assert_matches(kernels.kimi_k3_mxfp4_expert_handoff(requests[turn % 2]), expected[turn % 2])
    with pytest.raises(NotImplementedError, match="w2 must be preshuffled"):
        unshuffled = tagged(requests[0].w2, is_shuffled=False)
        kernels.kimi_k3_mxfp4_expert_handoff(dataclasses.replace(requests[0], w2=unshuffled))
    monkeypatch.setenv("AITER_DISABLE", "1")
    with pytest.raises(NotImplementedError, match="AITER_DISABLE"):
        kernels.kimi_k3_mxfp4_expert_handoff(requests[0])
