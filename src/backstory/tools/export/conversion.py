"""Turns a `Step` into an ONNX model, by either of torch's two exporters."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backstory.data.types import Columns
from backstory.errors import RunError, import_extra
from backstory.tools.export.step import Step

OPSET = 18
Exporter = Callable[[Step, tuple[Tensor, ...]], Any]

_READS = {"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


class _RefuseReads(TorchFunctionMode):
    """A trace would silently keep, for ever, whatever value Python read from a tensor."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _READS:
            raise RunError(
                f"the model reads a tensor's value in Python ({function.__name__}), which a graph "
                "cannot repeat; use tensor operations, such as torch.where for an if"
            )
        return function(*arguments, **(keywords or {}))


def by_tracing(step: Step, example: tuple[Tensor, ...]) -> Any:
    """The TorchScript exporter. It takes a fraction of a second, so it is tried first."""
    with _RefuseReads():
        step(*(tensor.clone() for tensor in example))
    inputs, outputs = _plain_names(step)
    file: Any = io.BytesIO()
    torch.onnx.export(
        step,
        example,
        file,
        input_names=inputs,
        output_names=outputs,
        opset_version=OPSET,
        dynamo=False,
        dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
    )
    model = import_extra("onnx", "onnx").load_from_string(file.getvalue())
    # This exporter passes on the negative axes of `movedim`, which ONNX does not allow.
    for node in model.graph.node:
        for order in node.attribute if node.op_type == "Transpose" else ():
            order.ints[:] = [axis % len(order.ints) for axis in order.ints]
    return model


def by_capture(step: Step, example: tuple[Tensor, ...]) -> Any:
    """The `torch.export` exporter. It takes seconds, and knows more operators."""
    import_extra("onnxscript", "onnx")
    inputs, outputs = _plain_names(step)
    program: Any = torch.onnx.export(
        step,
        example,
        input_names=inputs,
        output_names=outputs,
        opset_version=OPSET,
        dynamo=True,
        dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in example),),
        verbose=False,
    )
    return program.model_proto


EXPORTERS: tuple[Exporter, ...] = (by_tracing, by_capture)


def convert(step: Step, example: Columns, exporter: Exporter) -> bytes:
    """The bytes of the file. `example` holds a batch of every input."""

    def tensors() -> tuple[Tensor, ...]:
        return tuple(map(torch.tensor, example.values()))

    onnx = import_extra("onnx", "onnx")
    with _silence(), torch.no_grad():
        results = [result.numpy() for result in step(*tensors())]
        with _open_lengths(step):
            model = exporter(step, tensors())
    _declare(onnx, model.graph, step, example, dict(zip(step.outputs, results, strict=True)))
    _strip(model)
    model.producer_name, model.producer_version = "backstory", version("backstory")
    data: bytes = model.SerializeToString()
    onnx.checker.check_model(data)
    return data


@contextmanager
def _open_lengths(step: Step) -> Iterator[None]:
    """Makes `len(tensor)` mean `tensor.shape[0]` in the files that define the user's classes.

    Python forces a `len` to be an int, so both exporters would fix the batch size at that point.
    """

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    names = {kind.__module__ for module in step.modules() for kind in type(module).__mro__}
    with ExitStack() as stack:
        for name in names & sys.modules.keys():
            scope = vars(sys.modules[name])
            if name.partition(".")[0] not in ("torch", "backstory") and "len" not in scope:
                scope["len"] = length
                stack.callback(scope.pop, "len")
        yield


def _plain_names(step: Step) -> tuple[list[str], list[str]]:
    """Names for the exporters, which give their own meaning to one such as `obs.1`."""
    return (
        [f"given_{index}_" for index in range(len(step.inputs))],
        [f"made_{index}_" for index in range(len(step.outputs))],
    )


def _declare(onnx: Any, graph: Any, step: Step, inputs: Columns, outputs: Columns) -> None:
    """Give the graph its public names and shapes, and back the inputs that it does not use."""
    helper, used = onnx.helper, {value.name for value in graph.input}
    entries = [
        helper.make_node("Identity", [name], [plain])
        for name, plain in zip(inputs, _plain_names(step)[0], strict=True)
        if plain in used
    ]
    exits = [
        helper.make_node("Identity", [value.name], [name])
        for name, value in zip(outputs, graph.output, strict=True)
    ]
    nodes = [*entries, *graph.node, *exits]
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    for declared, arrays in ((graph.input, inputs), (graph.output, outputs)):
        for name, array in arrays.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            declared.append(helper.make_tensor_value_info(name, kind, ["batch", *array.shape[1:]]))


def _strip(message: Any) -> None:
    """Drop the exporter's notes at every depth: they hold stack traces, with local paths."""
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _strip(child)


@contextmanager
def _silence() -> Iterator[None]:
    """The exporters warn of much that cannot matter once the result has been verified."""
    with (
        warnings.catch_warnings(),
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        ExitStack() as stack,
    ):
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        # When tracing fails, C++ prints the whole graph to the descriptor, if there is one.
        with suppress(OSError):
            stack.callback(os.close, kept := os.dup(1))
            stack.callback(os.dup2, kept, 1)
            os.dup2(nowhere.fileno(), 1)
        yield
