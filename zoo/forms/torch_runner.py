"""Running a user's `torch.nn.Module` on NumPy arrays.

Each call copies the weights into a real instance of the module. Swapping tensors in and out, as
`torch.func` does, would miss any other reference to them, and any recomputation in `backward`.
Training reuses its instances. Each evaluation has a new one, since a module in that mode may keep
what it has computed from its weights.
"""

import hashlib
import inspect
import itertools
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from zoo.errors import ZooError
from zoo.forms import ON_THE_CPU
from zoo.forms.whole import sequence_in, updated_in_training

Batch = Float[np.ndarray, "batch time width"]
Vector = Float[np.ndarray, " values"]

# The random generators are global, so threads take turns in the user's code.
_turn = threading.RLock()

# Integers travel as float32, which holds them exactly up to this.
_MAX_INTEGER = 2**24


class Slot(NamedTuple):
    """One of the module's tensors that the layer holds. A complex one has a last axis of two."""

    name: str
    shape: tuple[int, ...]
    role: Literal["parameter", "undecayed", "buffer"]


class _Graph(NamedTuple):
    """An instance in mid-call, and the idle instances that it returns to."""

    module: Any
    inputs: Any
    outputs: Any
    idle: list[Any]

    def release(self) -> None:
        self.idle.append(self.module)


# Graphs that wait for their backward pass, by ticket. They belong to no runner, since compiled code
# may take each pass from another of several equal ones. Past the limit, the oldest is dropped.
_waiting: dict[int, _Graph] = {}
_tickets = itertools.count()
_MAX_WAITING = 32


class Runner:
    """Instances of one module at one width. Runners of the same module are equal, as `jit` needs.

    The layer holds the tensors that train or are drawn at random, and passes them as one vector.
    The others are constants, which every instance has from its constructor.
    """

    def __init__(self, factory: Callable[..., Any], width: int, options: Mapping[str, Any]) -> None:
        self.factory, self.width, self.options = factory, width, dict(options)
        module, spare = self.new(0), self.new(1)
        _require_registered(module)
        tensors, others = _tensors(module), _tensors(spare)
        self.slots = tuple(
            Slot(name, tuple(_real(tensor).shape), _role(tensor))
            for name, tensor in tensors.items()
            if _role(tensor) != "buffer" or not _same(tensor, others.get(name, tensor))
        )
        held = {slot.name: _real(others[slot.name]) for slot in self.slots}
        for name, tensor in held.items():
            if tensor.numel() and tensor.data_ptr() == tensors[name].data_ptr():
                raise ZooError(
                    f"all its instances share the memory of '{name}'. Build a new module at each "
                    "call, and clone or deep-copy any weights that it starts from."
                )
        _require_storable(held)
        constants = [tensor for name, tensor in tensors.items() if name not in held]
        # A factory in a notebook may build another module than it did, after a cell has run again.
        self._identity = (factory, width, self.slots, _description(module, constants))
        self._idle, self._tried = [module], set[tuple[int, bool, bool]]()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Runner):
            return False
        return self._identity == other._identity and self.options == other.options

    def __hash__(self) -> int:
        return hash(self._identity[1:3])

    def new(self, seed: int) -> Any:
        """An instance with the module's own initialisation."""
        with _seeded(seed):
            module = self.factory(self.width, **self.options)
        if not isinstance(module, torch.nn.Module):
            raise ZooError(
                f"it takes no key, so it must give a torch.nn.Module, not {type(module).__name__}. "
                "The factory of a JAX layer takes (width, *, key, options...)."
            )
        for name, tensor in _tensors(module).items():
            if tensor.device.type != "cpu":
                raise ZooError(f"'{name}' is on the device {tensor.device}. {ON_THE_CPU}")
        return module

    def initial(self, seed: int) -> Vector:
        """The weights of a new instance."""
        return self.vector(self.held(self.new(seed)))

    def held(self, module: Any) -> list[Any]:
        """The instance's tensor for each slot."""
        paths = (slot.name.rpartition(".") for slot in self.slots)
        return [getattr(module.get_submodule(owner), name) for owner, _, name in paths]

    def vector(self, tensors: list[Any]) -> Vector:
        """A tensor for each slot, end to end. `None` stands for zeros."""
        vector = torch.zeros(sum(math.prod(slot.shape) for slot in self.slots), dtype=torch.float32)
        for part, tensor in zip(self._split(vector), tensors, strict=True):
            if tensor is not None:
                part.copy_(_real(tensor.to_dense()))
        return vector.numpy()

    def load(self, module: Any, weights: Vector) -> Any:
        """Copy the weights into an instance, and return it."""
        for tensor, part in zip(self.held(module), self._split(_copy(weights)), strict=True):
            _real(tensor).copy_(part)
        return module

    def forward(
        self, weights: Vector, xs: Batch, seed: int | None, *, keep: bool
    ) -> tuple[Batch, int]:
        """The outputs, in training mode if there is a seed, and a ticket for any graph kept."""
        with _turn:
            graph, ticket = self._run(weights, xs, seed, gradient=keep), 0
            ys = graph.outputs.detach().to(torch.float32, copy=True).contiguous().numpy()
            if keep:
                ticket = 1 + next(_tickets) % (2**31 - 1)
                _waiting[ticket] = graph
                if len(_waiting) > _MAX_WAITING:
                    _waiting.pop(next(iter(_waiting))).release()
            else:
                graph.release()
        return ys, ticket

    def backward(
        self, weights: Vector, xs: Batch, cotangents: Batch, seed: int | None, ticket: int
    ) -> tuple[Vector, Batch]:
        """The gradients of the weights and the inputs, through the ticket's graph if it waits."""
        with _turn:
            graph = _waiting.pop(ticket, None) or self._run(weights, xs, seed, gradient=True)
            if graph.outputs.requires_grad:
                with _seeded(seed or 0):
                    graph.outputs.backward(_copy(cotangents).to(graph.outputs.dtype))
            of_weights = self.vector([tensor.grad for tensor in self.held(graph.module)])
            graph.module.zero_grad()
            graph.release()
        if graph.inputs.grad is None:
            return of_weights, np.zeros_like(xs)
        return of_weights, graph.inputs.grad.contiguous().numpy()

    def try_out(self, length: int, *, training: bool, gradient: bool) -> None:
        """Run on made-up inputs, so that a fault is raised here and not inside compiled code.

        A sequence must get the same outputs whatever else is in its batch, and from a fresh
        instance as from one that has run, which in training was with other weights.
        """
        if (length, training, gradient) in self._tried:
            return
        noise = np.random.default_rng(0).normal(size=(5, length, self.width))
        batch, other_batch = noise[[1, 0, 2]], noise[[3, 0, 4]]

        def middle_output(module: Any, xs: Batch, backward: bool = False) -> Any:
            with _seeded(0), torch.set_grad_enabled(gradient):
                inputs = _copy(xs).requires_grad_().clone()
                ys = sequence_in(module.train(training)(inputs), xs.shape)
                if backward and ys.requires_grad:
                    ys.sum().backward()
            return ys[1].detach().float().nan_to_num()

        fresh, used = self.new(0), self.new(0)
        before = {name: x.clone() for name, x in fresh.state_dict().items() if torch.is_tensor(x)}
        weights, wanted = self.vector(self.held(fresh)), middle_output(fresh, batch, backward=True)
        after = fresh.state_dict()
        for name, tensor in before.items():
            # Zeroing weights under a mask gives the same outputs, though the zeros are not kept.
            if not _same(tensor * (after[name] != 0), after[name]):
                raise updated_in_training(name)

        for tensor, slot in zip(self.held(used), self.slots, strict=True):
            if training and slot.role != "buffer":
                _real(tensor).mul_(0.9)
        middle_output(used, batch)
        found = middle_output(self.load(used, weights), other_batch)
        if (found - wanted).abs().max() > 1e-4 * wanted.abs().max():
            raise ZooError(
                "its outputs for one sequence depend on the others in the batch, or on an earlier "
                "call. It must read (batch, time, width), which PyTorch's own recurrent and "
                "attention modules do only with batch_first=True, and keep no state between "
                "calls, nor in training anything that it computed from its weights."
            )

        if training:
            # The same call again, so that a cache or a record of the last call stays as it is.
            first = _attributes(fresh)
            middle_output(fresh, batch)
            for name, value in _attributes(fresh).items():
                if not _same(first.get(name, value), value):
                    raise ZooError(
                        f"it changes '{name}' from one training call to the next, and only "
                        "gradients change a layer here. Make it a constant or an option."
                    )
        self._tried.add((length, training, gradient))

    def _run(self, weights: Vector, xs: Batch, seed: int | None, *, gradient: bool) -> _Graph:
        idle = [] if seed is None else self._idle
        module = self.load(idle.pop() if idle else self.new(0), weights)
        module.train(seed is not None)
        inputs = _copy(xs).requires_grad_(gradient)
        with _seeded(seed or 0), torch.set_grad_enabled(gradient):
            # The clone is no leaf of the graph, so the module may write into it.
            outputs = sequence_in(module(inputs.clone() if gradient else inputs), xs.shape)
        return _Graph(module, inputs, outputs, idle)

    def _split(self, vector: Any) -> list[Any]:
        parts = vector.split([math.prod(slot.shape) for slot in self.slots])
        return [part.view(slot.shape) for part, slot in zip(parts, self.slots, strict=True)]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed every global generator that the user's code may draw from, and restore them after."""
    with _turn:
        saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(saved[0])
            np.random.set_state(saved[1])
            random.setstate(saved[2])


def _plain(module: Any) -> Iterator[tuple[str, Any]]:
    """The plain attributes of every part of a module, by their full names."""
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            yield f"{prefix}.{name}".lstrip("."), value


def _tensors(module: Any) -> dict[str, Any]:
    """Parameters, buffers and plain attributes. A tensor with several names has the first."""
    named = [*module.named_parameters(), *module.named_buffers()]
    named += [(name, x) for name, x in _plain(module) if torch.is_tensor(x) and x.grad_fn is None]
    first_names = {id(tensor): name for name, tensor in reversed(named)}
    return {name: tensor for name, tensor in named if first_names[id(tensor)] == name}


def _attributes(module: Any) -> dict[str, Any]:
    """A copy of each buffer, and of each number or tensor in a plain attribute, as a tensor."""
    named = [*module.named_buffers(), *_plain(module)]
    numbers = {name: torch.tensor(np.float64(x)) for name, x in named if isinstance(x, Real)}
    return numbers | {name: x.detach().clone() for name, x in named if torch.is_tensor(x)}


def _require_registered(module: Any) -> None:
    """Refuse weights in a plain list or dictionary, where PyTorch does not look for them."""
    known = set(map(id, module.parameters()))
    for name, value in _plain(module):
        items = list(value.values()) if isinstance(value, dict) else value
        for item in items if isinstance(items, list | tuple) else ():
            weights = item.parameters() if isinstance(item, torch.nn.Module) else [item]
            if any(_role(x) != "buffer" and id(x) not in known for x in weights):
                raise ZooError(
                    f"'{name}' is a plain {type(value).__name__}, so the weights in it would not "
                    "train. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
                )


def _role(tensor: Any) -> Literal["parameter", "undecayed", "buffer"]:
    if not (isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad):
        return "buffer"
    # The first is the mark of Mamba's code, and the second that of S4's and Hyena's.
    marked = getattr(tensor, "_no_weight_decay", False)
    marked = marked or getattr(tensor, "_optim", {}).get("weight_decay") == 0
    return "undecayed" if marked else "parameter"


def _require_storable(tensors: Mapping[str, Any]) -> None:
    """Refuse tensors that a vector of float32 cannot stand for. This overwrites them."""
    for index, (name, tensor) in enumerate(tensors.items()):
        if not tensor.is_floating_point() and (tensor.long().abs() > _MAX_INTEGER).any():
            raise ZooError(
                f"'{name}' has random integers past {_MAX_INTEGER:,}, which cannot be saved. "
                "Draw smaller ones, or draw them from a torch.Generator with a fixed seed."
            )
        tensor.fill_(index % 128)
    for index, (name, tensor) in enumerate(tensors.items()):
        if not torch.equal(tensor, torch.full_like(tensor, index % 128)):
            raise ZooError(
                f"'{name}' shares its memory with another tensor. To tie weights, assign the same "
                "Parameter to both, or take the view in forward."
            )


def _description(module: Any, constants: list[Any]) -> list[Any]:
    """The methods and plain settings of every part of a module, and a digest of each constant."""
    described: list[Any] = []
    for part in module.modules():
        described += [x.__code__ for x in vars(type(part)).values() if inspect.isfunction(x)]
        described += [repr(x) for x in vars(part).values() if isinstance(x, int | float | str)]
    values = (_real(tensor.to_dense()).double().contiguous() for tensor in constants)
    return described + [hashlib.sha256(x.numpy().tobytes()).digest() for x in values]


def _same(first: Any, second: Any) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first.to_dense(), second.to_dense(), rtol=0, atol=0, equal_nan=True)


def _real(tensor: Any) -> Any:
    """A view outside the graph, in which a complex number is a pair."""
    tensor = tensor.detach().resolve_conj()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _copy(array: Float[np.ndarray, "..."]) -> Any:
    return torch.from_numpy(np.array(array, np.float32, order="C"))
