"""Builds the head and the network that the settings describe. No model is called on the way."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from backstory.data.actions import ActionSpec
from backstory.data.observations import ObservationSpec
from backstory.errors import InputError
from backstory.policy.acer_heads import acer_head
from backstory.policy.dense import Dense
from backstory.policy.encoders import CustomFront, ImageFront
from backstory.policy.heads import Head, Output, PolicyHead
from backstory.policy.memories.attention import Attention
from backstory.policy.memories.gated import Gated
from backstory.policy.memories.lru import Lru
from backstory.policy.memories.stateless import Stateless
from backstory.policy.memory import Memory
from backstory.policy.network import SUMMARY, Network, Tower
from backstory.policy.normalizer import Normalizer
from backstory.policy.q_head import Exploration, QHead
from backstory.settings import ACER, DQN, OnPolicy, Settings
from backstory.settings.references import refuse_descriptions, resolve


def build_head(settings: Settings, actions: ActionSpec) -> Head:
    """The head of the settings' algorithm."""
    if isinstance(settings, OnPolicy):
        return PolicyHead(actions, settings.initial_std)
    if isinstance(settings, DQN):
        return QHead(actions, settings.dueling, settings.rescale_values, Exploration.of(settings))
    if isinstance(settings, ACER):
        return acer_head(actions, settings.initial_std)
    raise InputError(f"{type(settings).__name__} has no head")


def _factory(choice: Any, setting: str) -> Callable[..., Any]:
    factory: Callable[..., Any] = resolve(choice, setting) if isinstance(choice, str) else choice
    if not callable(factory):
        raise InputError(f"{setting} = {choice!r} is neither a class nor a function")
    if isinstance(factory, nn.Module):
        raise InputError(
            f"{setting} is a {type(factory).__name__} that is already built; pass its class or "
            "a function that builds it, since each network needs its own"
        )
    return factory


def _encoder_factory(choice: Any) -> Callable[..., Any]:
    factory = _factory(choice, "encoder")
    try:
        inspect.signature(factory).bind("space")
    except TypeError as error:
        name = getattr(factory, "__name__", factory)
        raise InputError(
            f"encoder {name} cannot be made from the observation space alone: {error}"
        ) from None
    return factory


def _make(factory: Callable[..., Any], *sizes: Any, **keywords: Any) -> Any:
    """Call a memory's factory, and blame the settings if it does not take their keywords."""
    try:
        inspect.signature(factory).bind(*sizes, **keywords)
    except TypeError as error:
        name = getattr(factory, "__name__", factory)
        raise InputError(
            f"memory {name} cannot be made from input_size and {keywords}: {error}. "
            "It gets memory_kwargs, and memory_size and memory_layers if they are set."
        ) from None
    return factory(*sizes, **keywords)


def _refuse_lazy_layers(module: nn.Module, setting: str) -> None:
    for part in module.modules():
        if any(map(nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
            raise InputError(
                f"the {setting} holds a {type(part).__name__}, which has no weights until it is "
                "called, and training makes up no batch to call it on. Give the layer its sizes, "
                "or call it once when you build it."
            )


def build_memory(settings: Settings, input_size: int) -> Memory:
    """The memory that `memory` names."""
    choice, keywords = settings.memory, settings.memory_kwargs
    refuse_descriptions(keywords, "memory_kwargs")
    size, layers = settings.memory_size or 0, settings.memory_layers or 0
    if choice == "none":
        return Stateless(input_size, [size] * layers, settings.activation)
    if choice in ("lstm", "gru"):
        return Gated(input_size, "lstm" if choice == "lstm" else "gru", size, layers)
    if choice == "lru":
        memory = _make(Lru, input_size, size, layers, **keywords)
    elif choice == "attention":
        memory = _make(Attention, input_size, size, layers, settings.attention_len, **keywords)
    else:
        sizes = {n: v for n, v in (("memory_size", size), ("memory_layers", layers)) if v}
        factory = _factory(choice, "memory")
        if isinstance(factory, type) and not issubclass(factory, Memory):
            raise InputError(f"memory must make a backstory.Memory, not a {factory.__name__}")
        memory = _make(factory, input_size, **{**sizes, **keywords})
    if not isinstance(memory, Memory):
        raise InputError(f"memory must make a backstory.Memory, not a {type(memory).__name__}")
    if not hasattr(memory, "output_size"):
        raise InputError(f"{type(memory).__name__}.__init__ must set self.output_size")
    _refuse_lazy_layers(memory, "memory")
    return memory


def build_network(
    settings: Settings, observations: ObservationSpec, normalizer: Normalizer, head: Head
) -> Network:
    """One tower for all of the head's outputs, or a second one for the critic's."""
    critic, critic_keys = (
        getattr(settings, "critic", "shared"),
        getattr(settings, "critic_keys", ()),
    )

    def tower(outputs: dict[str, Output], of_critic: bool, summary_size: int = 0) -> Tower:
        leaves = [leaf for leaf in observations.leaves if leaf.kind != "mask"]
        leaves = [leaf for leaf in leaves if of_critic or not leaf.is_under(critic_keys)]
        if not leaves:
            raise InputError("critic_keys leaves the policy nothing to observe")
        width = normalizer.width if of_critic else normalizer.public_width
        front: CustomFront | ImageFront | None = None
        sizes, frames = settings.encoder, settings.frame_stack
        if not isinstance(sizes, tuple):
            factory, sizes = _encoder_factory(sizes), ()
            front = CustomFront(factory, observations.space, leaves, normalizer.places, frames)
            _refuse_lazy_layers(front, "encoder")
        elif images := [leaf for leaf in leaves if leaf.kind == "image"]:
            front = ImageFront(images, width, frames)
        inputs = summary_size + (width if front is None else front.output_size)
        encoder = Dense(inputs, sizes, settings.activation)
        memory = (
            Stateless(encoder.output_size, [], settings.activation)
            if of_critic and critic != "separate"
            else build_memory(settings, encoder.output_size)
        )
        heads = {
            name: Dense(
                memory.output_size, [*settings.head_layers, size], settings.activation, gain
            )
            for name, (size, gain, _) in outputs.items()
        }
        return Tower(front, width, encoder, memory, heads)

    if critic == "shared" and not critic_keys:
        return Network([tower(head.outputs, False)], settings.compiled)
    ours = {name: output for name, output in head.outputs.items() if not output.of_critic}
    theirs = {name: output for name, output in head.outputs.items() if output.of_critic}
    summary_size = (settings.memory_size or 64) if critic == "shared" else 0
    if summary_size:
        ours[SUMMARY] = Output(summary_size, 1.0)
    return Network([tower(ours, False), tower(theirs, True, summary_size)], settings.compiled)
