"""`tilewright.nn.convert`."""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from tilewright.core.errors import InputError
from tilewright.gemm.operand import whole_number
from tilewright.nn.linear import Conv1D, Linear
from tilewright.nn.linear_kernels import DTYPES
from tilewright.nn.quantized_linear import QuantizedLinear
from tilewright.nn.storage import Storage
from tilewright.nn.timing import in_graph
from tilewright.runtime import affinity, cache, host
from tilewright.runtime.registry import open_device
from tilewright.runtime.timing import time_in_turn
from tilewright.tuning.settings import Progress, Settings
from tilewright.tuning.versions import code_digest

# The share of the budget for searching, and the least that a search can use.
_SEARCH_SHARE, _MIN_SEARCH_SECONDS = 0.7, 1.0
# So many layers of one shape are timed in turn, so that their weights come from memory as in the model.
_MAX_TIMED_LAYERS, _TIMING_SECONDS, _MIN_TURNS = 12, 0.02, 2


@dataclass
class _Layer:
    """One module of the model, with all its names."""

    names: list[str]
    old: Any
    is_tied: bool = False
    new: Any = None

    @property
    def is_transposed(self) -> bool:
        return not isinstance(self.old, torch.nn.Linear)

    @property
    def weight(self) -> Any:
        """Of shape (out, in)."""
        return self.old.weight.T if self.is_transposed else self.old.weight


class _Shape(NamedTuple):
    n: int
    k: int
    has_bias: bool
    is_transposed: bool
    dtype: Any
    device: Any


def convert(
    model: Any,
    weights: str | None = None,
    *,
    group_size: int | None = None,
    zero_point: bool = True,
    rows: int | Sequence[int] = (1, 64),
    budget: float = 10.0,
    trials: int | None = None,
    seed: int = 0,
    skip: Sequence[str] | None = None,
    keep_faster: bool = True,
    checkpoint: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    quiet: bool = False,
) -> Any:
    """Replaces a model's `torch.nn.Linear` layers, and Transformers' `Conv1D`, with faster ones.

    Args:
        model: It is changed in place. Move it to its device and dtype first.
        weights: `int4`, `int8` or `fp8`. By default they stay as they are.
        group_size: So many weights along the input share a scale, and the activations stay floats. For `int4`
            it is 128 by default. With none, each output has a scale, and the activations are quantized too.
        zero_point: Whether each group also has an offset.
        rows: The counts of tokens in a call for which to search, and at which to compare.
        budget: Wall seconds for the whole call. 0 picks kernels by heuristic.
        trials, seed, progress: As for `gemm.tune`, for each search.
        skip: Names of modules to leave alone, with all that is in them.
        keep_faster: Whether a layer stays as it was if the new one would be slower.
        checkpoint: A `state_dict` of a converted model, to load. It says which layers are quantized, and how.
        quiet: Whether to print nothing.

    Returns:
        The model; or the new layer, if the model is itself a layer.

    Example:
        model = tw.nn.convert(model, weights="int8")
    """
    settings = Settings(budget, trials, seed, progress=progress)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(checkpoint, Mapping | None):
        raise InputError(f"checkpoint must be a state_dict, as torch.load gives it, not {checkpoint!r:.60}")
    if weights is None and group_size is not None:
        raise InputError("group_size needs weights to be int4 or int8")
    if weights is not None and checkpoint is not None:
        raise InputError("a checkpoint says how its layers are quantized; leave out weights")
    if weights is not None:
        Storage.of(weights, group_size, zero_point, torch.float32)
    counts = sorted(
        {whole_number(each, "each of rows") for each in (rows if isinstance(rows, Sequence) else [rows])}
    )
    if not counts:
        raise InputError("rows must have at least one count")
    layers, left = _layers_of(model, [skip] if isinstance(skip, str) else skip or ())
    say = (lambda text: None) if quiet else partial(print, file=sys.stderr, flush=True)
    made: dict[Any, QuantizedLinear] = {}
    shapes: dict[tuple[_Shape, Any], list[_Layer]] = defaultdict(list)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for layer in layers:
            storage = _storage_for(layer, weights, group_size, zero_point, checkpoint)
            layer.new = _replacement(layer, storage, made, is_loaded=checkpoint is not None)
            # Attributes that the model has put on the layer.
            vars(layer.new).update(vars(layer.old) | vars(layer.new))
            weight = layer.weight
            shape = _Shape(
                *weight.shape, layer.old.bias is not None, layer.is_transposed, weight.dtype, weight.device
            )  # type: ignore[call-arg]
            shapes[shape, storage].append(layer)
        groups = [(shape, own) for (shape, _), own in shapes.items()]
        _tune(groups, counts, settings, say)
        lines = []
        for shape, own in groups:
            speeds = _speed_ups(shape, own, counts)
            is_loaded = checkpoint is not None and isinstance(own[0].new, QuantizedLinear)
            is_slower = keep_faster and geometric_mean(speeds) < 1 and not is_loaded
            for layer in own:
                cells = [layer.names[0], f"{shape.k} -> {shape.n}", *(f"{each:.2f}x" for each in speeds)]
                error = "" if is_loaded else f"{_error(layer, counts[0]):.1e}"
                lines.append([*cells, error, "kept, as it is faster" if is_slower else ""])
                layer.new = None if is_slower else layer.new
    # Nothing has changed until now, so an error above leaves the model whole.
    for layer in layers:
        for name in layer.names if layer.new else ():
            if not name:
                model = layer.new
                continue
            parent, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(parent), own_name, layer.new)
    if checkpoint is not None:
        _load(model, checkpoint)
    if not quiet:
        lines += [[name, *[""] * (len(counts) + 2), f"kept, as {reason}"] for name, reason in left.items()]
        _print_table(
            ["Layer", "Features", *(f"{each} row{'s' * (each > 1)}" for each in counts), "Error", ""], lines
        )
        count = sum(bool(each.new) for each in layers)
        print(f"Converted {count} of {len(lines)} layers in {settings.elapsed:.1f} s")
    return model


def _load(model: Any, checkpoint: Mapping[str, Any]) -> None:
    """A file of safetensors has a tied tensor under only one of its names."""
    own = model.state_dict(keep_vars=True)
    given = {id(tensor): checkpoint[name] for name, tensor in own.items() if name in checkpoint}
    try:
        model.load_state_dict(
            {**{name: given[id(each)] for name, each in own.items() if id(each) in given}, **checkpoint}
        )
    except RuntimeError as error:
        raise InputError(f"the checkpoint does not fit the converted model: {error}") from error


def _layers_of(model: Any, skip: Sequence[str]) -> tuple[list[_Layer], dict[str, str]]:
    """Those to convert, and why each other one is left."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [each for each in skip if each not in modules]:
        raise InputError(f"skip names {unknown[0]!r}, which is no module of the model")
    found: dict[Any, _Layer] = {}
    for name, module in modules.items():
        kind = type(module)
        is_conv = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers")
        if is_conv or isinstance(module, torch.nn.Linear | Conv1D):
            found.setdefault(module, _Layer([], module)).names.append(name)
    reasons = {
        layer.names[0]: reason for layer in found.values() if (reason := _reason_to_leave(layer, skip))
    }
    layers = [layer for layer in found.values() if layer.names[0] not in reasons]
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    owners.subtract(id(layer.old.weight) for layer in layers)
    for layer in layers:
        layer.is_tied = owners[id(layer.old.weight)] > 0
    return layers, reasons


def _reason_to_leave(layer: _Layer, skip: Sequence[str]) -> str:
    old, weight = layer.old, layer.old.weight
    hooks = old._forward_hooks, old._forward_pre_hooks, old._backward_hooks, old._backward_pre_hooks
    if any(f"{name}.".startswith(f"{each}.") for name in layer.names for each in skip):
        return "it is skipped"
    if isinstance(old, torch.nn.Linear) and type(old) not in (torch.nn.Linear, Linear):
        return "it is of a subclass"
    if any(hooks) or "forward" in vars(old) or set(old.state_dict()) - {"weight", "bias"}:
        return "it has hooks or state of its own"
    if type(weight) is not torch.nn.Parameter or weight.layout != torch.strided or not weight.numel():
        return "its weight is no plain matrix"
    is_served = weight.dtype in DTYPES and weight.device.type in ("cpu", "cuda")
    return "" if is_served else f"it is {weight.dtype} on {weight.device}"


def _storage_for(
    layer: _Layer, weights: Any, group_size: Any, zero_point: Any, checkpoint: Any
) -> Storage | None:
    if checkpoint is not None:
        numbers = checkpoint.get(f"{layer.names[0]}.quantization".lstrip("."))
        return None if numbers is None else Storage.from_state(numbers)
    return None if weights is None else Storage.of(weights, group_size, zero_point, layer.weight.dtype)


def _replacement(
    layer: _Layer, storage: Storage | None, made: dict[Any, QuantizedLinear], is_loaded: bool
) -> Any:
    """`made` has the quantized layers by their weights, so that those which shared one share its codes."""
    old = layer.old
    for parameter in old.parameters() if storage is None else (old.bias,):
        # One that is mapped from a file may start at any byte, and every call would then copy it.
        if parameter is not None and parameter.data_ptr() % parameter.element_size():
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()
    if storage is None:
        return (Conv1D if layer.is_transposed else Linear.sharing)(old.weight, old.bias).train(old.training)
    twin = made.get(key := (id(old.weight), layer.is_transposed, storage))
    weight = layer.weight.to("meta") if twin or is_loaded else layer.weight
    new = QuantizedLinear(
        weight,
        old.bias,
        storage.weights,
        group_size=storage.group_size or None,
        zero_point=storage.zero_point,
    )
    for name, buffer in new._buffers.items():
        if twin:
            new._buffers[name] = twin._buffers[name]
        elif is_loaded and buffer is not None:
            new._buffers[name] = torch.zeros_like(buffer, device=old.weight.device)
    new._is_transposed = layer.is_transposed
    if layer.is_tied:
        new._tie(old.weight)
    made[key] = new
    return new.train(old.training)


def _tune(
    groups: Sequence[tuple[_Shape, list[_Layer]]], counts: Sequence[int], settings: Settings, say: Any
) -> None:
    """Shapes with more weights get more of the budget. A share too small to use goes to the others."""
    jobs = [(shape, own, count) for shape, own in groups for count in counts]
    jobs.sort(key=lambda job: -len(job[1]) * job[0].n * job[0].k)
    sizes = [math.sqrt(len(own) * shape.n * shape.k) for shape, own, _ in jobs]
    seconds = _SEARCH_SHARE * settings.budget if settings.allows_search else 0
    while sizes and seconds * sizes[-1] / sum(sizes) < _MIN_SEARCH_SECONDS:
        sizes.pop()

    def make(shape: _Shape, own: list[_Layer], count: int, **search: Any) -> Any:
        return own[0].new._kernels.operator_for(count, shape.dtype, shape.device, **search)

    if rest := jobs[len(sizes) :]:
        say(f"Compiling and verifying {len(rest)} kernels")
        threads = torch.get_num_threads()

        def start() -> None:
            affinity.unpin()
            torch.set_num_threads(threads)

        with ThreadPoolExecutor(host.cores(), initializer=start) as pool:
            list(pool.map(lambda job: make(*job), rest))
    is_interrupted = False
    for done, ((shape, own, count), size) in enumerate(zip(jobs, sizes, strict=False)):
        share = seconds * size / sum(sizes)
        share = 0 if is_interrupted or settings.elapsed + share > settings.budget else share
        say(f"Tuning {done + 1} of {len(sizes)}: {shape.k} -> {shape.n} at {count} rows, for {share:.1f} s")
        search = {"trials": settings.trials, "seed": settings.seed, "progress": settings.progress}
        is_interrupted |= make(shape, own, count, budget=share, **search).tuning.interrupted


def _input(layer: _Layer, count: int) -> Any:
    """It leaves PyTorch's own random numbers as they were."""
    numbers = torch.randn(
        count, layer.weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return numbers.to(layer.weight)


def _error(layer: _Layer, count: int) -> float:
    """The norm of the change in its output on random inputs, as a share of that output's."""
    x = _input(layer, count)
    old, new = layer.old(x).float(), layer.new(x).float()
    return float((new - old).norm() / old.norm().clamp(min=1e-30))


def _speed_ups(shape: _Shape, layers: list[_Layer], counts: Sequence[int]) -> list[float]:
    """A gain is remembered. A loss may have been noise, and is measured again."""
    layers, kernels = layers[:_MAX_TIMED_LAYERS], layers[0].new._kernels
    designs = [kernels.operator_for(count, shape.dtype, shape.device).description for count in counts]
    peer = (
        type(layers[0].old),
        torch.__version__,
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
    )
    facts = shape, kernels.shape, counts, len(layers), designs, peer, open_device(shape.device).info
    if known := cache.recall(key := ["speed-ups", repr(facts), code_digest("gemm", "nn")]):
        return list(map(float, known.split()))
    speeds = []
    for count in counts:
        x = _input(layers[0], count)
        sides = [
            [partial(module, x) for module in side]
            for side in zip(*((each.old, each.new) for each in layers), strict=True)
        ]
        if shape.device.type == "cuda":
            with torch.cuda.device(shape.device):
                old, new = time_in_turn(list(map(in_graph, sides)), _TIMING_SECONDS)
        else:
            old, new = _least_seconds(sides)
        speeds.append(max(old, 1e-9) / max(new, 1e-9))
    if geometric_mean(speeds) >= 1:
        cache.keep_if_possible(key, " ".join(map(str, speeds)).encode())
    return speeds


def _least_seconds(sides: Sequence[Sequence[Any]]) -> list[float]:
    """The sides take turns."""
    least, end, turns = [math.inf] * len(sides), time.perf_counter() + _TIMING_SECONDS, 0
    while (turns := turns + 1) <= _MIN_TURNS or time.perf_counter() < end:
        for position, calls in enumerate(sides):
            start = time.perf_counter()
            for call in calls:
                call()
            least[position] = min(least[position], time.perf_counter() - start)
    return least


def _print_table(head: list[str], lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(head, *lines, strict=True)]
    for name, *figures, note in head, *lines:
        cells = (each.rjust(width) for each, width in zip(figures, widths[1:], strict=False))
        print("  ".join([name.ljust(widths[0]), *cells, note]).rstrip())
