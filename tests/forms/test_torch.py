"""A PyTorch module runs as PyTorch runs it, which is the oracle throughout."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
from support import KEY, assert_close

import zoo
from zoo.analysis.contract import NotApplicable, require_length
from zoo.model import parameter_count, recurrent_mask, with_dropout
from zoo.registry import LAYERS
from zoo.testing import run_checks

torch = pytest.importorskip("torch")
nn, checkpoint = torch.nn, pytest.importorskip("torch.utils.checkpoint").checkpoint
XS = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().numpy().copy())

    @staticmethod
    def backward(context, gradient):
        return -3 * gradient


class Everything(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.second.weight = self.first.weight
        self.listed = [self.first.bias]
        self.phase = nn.Parameter(torch.randn(width, dtype=torch.complex64))
        self.phase._no_weight_decay = True
        self.unused = nn.Parameter(torch.zeros(()))
        self.locked = nn.Parameter(torch.randn(width), requires_grad=False)
        self.register_buffer("order", torch.randperm(width))
        self.register_buffer("huge", torch.tensor(2**40 + 1))
        self.plain = torch.tensor(np.random.rand(width) + random.random()).float()
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, x, mask=None):
        self.gru.weight_hh_l0.data[0] = 0
        x.mul_(int(self.huge) % 2**20 + 1)
        x = checkpoint(self.first, x, use_reentrant=False)
        x = Reversed.apply(self.second(x.tanh()) * self.phase.exp().real) + self.listed[0]
        return self.gru(x[..., self.order] * self.locked * self.plain)


class Around(nn.Module):
    """A scale, and any function of the module and the scaled inputs."""

    def __init__(self, width, function):
        super().__init__()
        self.scale, self.function = nn.Parameter(torch.rand(width) + 1), function

    def forward(self, x):
        return self.function(self, x * self.scale)


def around(function):
    return zoo.create_layer(Around, 4, key=KEY, function=function)


def total(layer, xs, keys=None):
    def one(xs, key):
        return (layer if key is None else with_dropout(layer, key))(xs)

    ys = jax.vmap(one)(xs, keys)
    return ys.sum(), ys


gradients = jax.grad(total, (0, 1), has_aux=True)


def test_outputs_and_gradients_are_pytorchs_own():
    layer = eqx.filter_jit(zoo.create_layer)(Everything, 4, key=KEY)
    (of_layer, of_inputs), ys = jax.jit(gradients)(layer, XS)

    torch.manual_seed(seed := int(jax.random.bits(KEY)))
    np.random.seed(seed)
    random.seed(seed)
    module, inputs = Everything(4), torch.tensor(XS, requires_grad=True)
    torch.testing.assert_close(zoo.unwrap(layer)[0].state_dict(), module.state_dict())
    outputs = module(inputs.clone())[0]
    outputs.sum().backward()
    wanted = {name: x.grad for name, x in module.named_parameters() if x.requires_grad}
    wanted |= {"phase": torch.view_as_real(wanted["phase"]), "unused": torch.zeros(())}
    wanted = jax.tree.map(lambda x: x.detach().numpy(), (outputs, inputs.grad, wanted))
    assert_close((ys, of_inputs, of_layer.weights()), wanted, 1e-6)
    assert parameter_count(layer) == 20 + 8 + 1 + 120
    assert [name for name, marked in recurrent_mask(layer).weights().items() if marked] == ["phase"]


def test_building_leaves_the_users_generators_alone_and_compiles_once():
    before = torch.get_rng_state(), np.random.get_state()[1]
    first, second = (zoo.create_layer(Everything, 4, key=jax.random.key(n)) for n in (0, 1))
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert (first.buffers["plain"] != second.buffers["plain"]).all()


def test_a_batch_is_one_forward_pass_and_each_seed_has_its_own_weights():
    calls = []

    def watched(module, x):
        calls.append((len(x), module.training, torch.is_grad_enabled()))
        return x

    layer = around(watched)
    layers = jax.tree.map(lambda scale: jnp.stack([scale, 2 * scale]), layer)
    train = jax.jit(jax.vmap(gradients, (0, None, None)))
    score, keys = jax.jit(total), jax.random.split(KEY, 3)
    for _ in range(2):  # Tracing tries the module out.
        calls.clear()
        (of_layers, of_inputs), ys = jax.block_until_ready(train(layers, XS, keys))
        jax.block_until_ready(score(layer, XS))
    assert calls == [(3, True, True), (3, True, True), (3, False, False)]
    scales = np.asarray(layers.parameters["scale"])[:, None, None]
    wanted = (XS * scales, scales + 0 * XS, np.stack([XS.sum((0, 1))] * 2))
    assert_close((ys, of_inputs, of_layers.parameters["scale"]), wanted, 1e-6)


def test_two_equal_layers_run_forward_once_each():
    calls = []
    layer = partial(Around, function=lambda module, x: calls.append(1) or x)
    model = zoo.create_model("stack", 4, 2, key=KEY, pattern=layer, hidden_size=4, norm=False)
    run = jax.jit(gradients)
    for _ in range(2):
        calls.clear()
        jax.block_until_ready(run(model, XS))
    assert len(calls) == 2


def dropout(module, x):
    return nn.functional.dropout(x, 0.5, module.training)


@pytest.mark.parametrize("way", ["kept", "recomputed", "per example", "rematerialised"])
def test_the_backward_pass_has_the_masks_of_the_forward_pass(way, monkeypatch):
    layer, keys, function = around(dropout), jax.random.split(KEY, 3), gradients
    if way == "recomputed":
        monkeypatch.setattr("zoo.forms.torch_runner._MAX_WAITING", 0)
    elif way == "per example":
        function = jax.vmap(lambda p, xs, key: gradients(p, xs[None], key[None]), (None, 0, 0))
    elif way == "rematerialised":
        function = jax.grad(jax.checkpoint(total), (0, 1), has_aux=True)
    (_, of_inputs), ys = jax.jit(function)(layer, XS, keys)
    ys, of_inputs = ys.reshape(XS.shape), of_inputs.reshape(XS.shape)
    assert 0.3 < (ys == 0).mean() < 0.7 and len(np.unique(ys == 0, axis=0)) == 3
    assert_close(of_inputs * XS, ys, 1e-6)


def test_masks_depend_on_the_key_alone_whatever_other_threads_draw():
    layer = around(lambda module, x: sum(dropout(module, x) for _ in range(20)))
    run = jax.jit(lambda seed: total(layer, XS, jax.random.split(jax.random.key(seed), 3))[1])
    alone = np.array([run(seed) for seed in range(40)])
    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(run, range(40)))) == alone).all()
    assert len(np.unique(alone, axis=0)) == 40


def remembering(module, x):
    module.last = x.detach() + getattr(module, "last", 0)
    return x + module.last


def caching(module, x):
    module.cached = getattr(module, "cached", module.scale.detach().exp())
    return x * module.cached


def test_a_cache_in_evaluation_follows_the_weights():
    def caching_in_evaluation(module, x):
        if module.training:
            vars(module).pop("cached", None)
            return x
        return caching(module, x)

    layer, run = around(caching_in_evaluation), jax.jit(total)
    for gain in (1, 2):
        scaled = jax.tree.map(partial(jnp.multiply, gain), layer)
        scale = np.asarray(scaled.parameters["scale"])
        assert_close(run(scaled, XS)[1], XS * scale * np.exp(scale), 1e-6)


def counting(module, x):
    module.calls = getattr(module, "calls", 0) + 1
    return x * (module.calls > 10)


def test_a_table_filled_once_and_a_record_of_the_last_call_are_no_state():
    def recording(module, x):
        if not hasattr(module, "table"):
            module.table, module.length = torch.ones(x.shape[1:]), x.shape[1]
        module.last, module.mean = dropout(module, x), x.mean().item()
        return x * module.table

    layer = around(recording)
    assert_close(with_dropout(layer, KEY)(XS[0]), layer(XS[0]), 1e-6)


def test_a_maximum_length_is_named_and_analyses_decline_it():
    layer = around(lambda module, x: x + torch.ones(8, 4)[torch.arange(x.shape[1])])
    words = r"\(time=9, width=4\).*IndexError.*runs on 8 positions.*at least 9"
    with pytest.raises(zoo.ZooError, match=words):
        layer(np.ones((9, 4), np.float32))
    with pytest.raises(NotApplicable, match="cannot read 9 positions"):
        require_length(layer, XS[0], 9)


@pytest.mark.parametrize(
    "factory",
    [
        lambda width, **kwargs: nn.Linear(width, width, **kwargs),
        lambda width, **_: nn.Linear(width, width),
    ],
)
def test_a_function_with_kwargs_may_give_a_module(factory):
    assert parameter_count(zoo.create_layer(factory, 4, key=KEY)) == 20


class Listed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.parts = [nn.Linear(width, width)]


class Normalised(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Overlapping(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.transposed = nn.Parameter(self.weight.data.T)


class Hashing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("salt", torch.randint(2**40, (width,)))


def needs_triton(module, x):
    raise ModuleNotFoundError("No module named 'triton'", name="triton")


def needs_cuda(width):
    raise AssertionError("Torch not compiled with CUDA enabled")


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda width: Normalised(width), "changes 'running_mean' as it runs"),
        (lambda width: nn.GRU(width, width), "batch_first=True"),
        (partial(Around, function=remembering), "or on an earlier call"),
        (partial(Around, function=caching), "computed from its weights"),
        (partial(Around, function=counting), "changes 'calls' from one training call to the next"),
        (Listed, "'parts' is a plain list.*nn.ModuleList"),
        (lambda mode="chunk", hidden_size=8: None, "takes 'mode' first.*gets the width.*subclass"),
        (lambda config: None, "takes 'config' first"),
        (nn.Linear(4, 4), "is a module already"),
        (lambda width: nn.Linear(width, 1), r"maps \(3, 6, 4\) to the shape \(3, 6, 1\)"),
        (Overlapping, "'weight' shares its memory"),
        (Hashing, "'salt' has random integers"),
        (lambda width: 3, "must give a torch.nn.Module, not int"),
        (
            partial(Around, function=needs_triton),
            "'triton'. It needs CUDA or Triton.*plain PyTorch",
        ),
        (needs_cuda, "CUDA enabled. It needs CUDA or Triton"),
        (lambda width: nn.Linear(width, width, device="meta"), "on the device meta.*on the CPU"),
    ],
)
def test_what_cannot_run_rightly_is_refused(factory, message):
    with pytest.raises(zoo.ZooError, match=message):
        with_dropout(zoo.create_layer(factory, 4, key=KEY), KEY)(XS[0])


def test_a_factory_of_one_instance_is_refused_and_its_weights_stay():
    module = nn.Linear(4, 4)
    weight = module.weight.clone()
    with pytest.raises(zoo.ZooError, match="share the memory of 'weight'"):
        zoo.create_layer(lambda width: module, 4, key=KEY)
    assert torch.equal(module.weight, weight)


def test_a_module_without_weights_has_a_gradient():
    layer = zoo.create_layer(lambda width: nn.Tanh(), 4, key=KEY)
    assert_close(jax.jit(gradients)(layer, XS)[0][1], 1 - np.tanh(XS) ** 2, 1e-6)


def test_a_default_that_breaks_its_annotation_is_not_passed():
    @pydantic.validate_call
    def strict(width: int, layer_idx: int = None, bias: bool = True):  # noqa: RUF013
        return nn.Linear(width, width, bias)

    assert parameter_count(zoo.create_layer(strict, 4, key=KEY, bias="false")) == 16


def test_a_module_is_no_model():
    with pytest.raises(zoo.ZooError, match="name it with --layer"):
        zoo.create_model(nn.LSTM, 2, 2, key=KEY)


def test_a_factory_that_now_builds_another_module_is_compiled_again():
    def factory(width):
        module = Around(width, lambda module, x: module.gain * x)
        module.gain = gain
        return module

    run, outputs = jax.jit(lambda layer: layer(XS[0])), []
    for gain in (1, 2):  # noqa: B007
        outputs.append(run(zoo.create_layer(factory, 4, key=KEY)))
    assert_close(outputs[1], 2 * outputs[0], 1e-6)


def test_an_edit_of_the_file_shows_and_an_error_names_its_line(cli):
    code = "import torch\nclass Mine(torch.nn.LayerNorm):\n  def forward(self, x): return {}\n"
    run = jax.jit(lambda layer: layer(XS[0]))
    for gain in (2, 3):
        Path("mine.py").write_text(code.format(f"{gain} * x"))
        assert_close(run(zoo.create_layer("mine.py:Mine", 4, key=KEY)), gain * XS[0], 1e-6)
    Path("mine.py").write_text(code.format("x @ x"))
    done = cli("train", "--layer", "mine.py:Mine", "--task", "icl-regression")
    assert done.status == 2 and "mine.py, line 3): RuntimeError" in done.err


def test_the_check_finds_a_difference_from_pytorch(monkeypatch):
    def problem(factory):
        return run_checks(LAYERS.get(factory), {}, (4,), [5])["same as its framework"]

    def unheld(width):
        number = random.random()
        return Around(width, lambda module, x: number * x)

    assert "its outputs differ" in problem(unheld)
    backward = zoo.forms.torch_runner.Runner.backward

    def doubled(*arguments, **keywords):
        of_weights, of_inputs = backward(*arguments, **keywords)
        return 2 * of_weights, of_inputs

    monkeypatch.setattr(zoo.forms.torch_runner.Runner, "backward", doubled)
    assert "the gradient of 'scale' differs" in problem(partial(Around, function=dropout))
