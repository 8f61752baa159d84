"""The elastic state of a PyTorch job, and the handlers that save, restore and sync its parts."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..._horovod.elastic import ObjectState, pickling
from ..._horovod.outline import Outline
from .. import _pickling as tensor_pickling
from .._model_state import ModuleAccess
from .._optimizer_state import OptimizerAccess
from ..functions import broadcast_optimizer_state, broadcast_parameters
from .sampler import ElasticSampler

__all__ = [
    "ModelStateHandler", "ObjectState", "OptimizerStateHandler", "SamplerStateHandler",
    "StateHandler", "TorchState", "get_handler_registry", "set_handler_registry",
]  # fmt: skip


class StateHandler:
    """Looks after one attribute of a `TorchState`, whose object is `value`.

    A subclass implements `save`, `restore` and `sync`, which change `value` in place.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keeps a copy of the value's state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Overwrites the value's state with the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0. Every rank must call this."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Takes over another object, and saves it."""
        self.value = value
        self.save()


class _PortableHandler(StateHandler):
    """Can take its state from any rank or from a file. It saves when it is made."""

    _saved: Any

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def sync(self) -> None:
        self._broadcast(0)

    def _broadcast(self, root: int) -> None:
        raise NotImplementedError

    def _outline(self) -> Outline:
        return {}

    def _export_commit(self) -> Any:
        return self._saved

    def _import_commit(self, exported: Any) -> None:
        self._saved = exported


class ModelStateHandler(_PortableHandler):
    """The handler of a module."""

    def save(self) -> None:
        self._saved = ModuleAccess(self.value).snapshot()

    def restore(self) -> None:
        ModuleAccess(self.value).restore(self._saved)

    def _broadcast(self, root: int) -> None:
        broadcast_parameters(self.value, root)

    def _outline(self) -> Outline:
        return ModuleAccess(self.value).outline(is_root=False)

    def _export_commit(self) -> Any:
        return tensor_pickling.dumps(self._saved)

    def _import_commit(self, exported: Any) -> None:
        self._saved = tensor_pickling.loads(*exported)


class OptimizerStateHandler(_PortableHandler):
    """The handler of an optimizer. It keeps the parameter groups that a script may hold."""

    def save(self) -> None:
        self._saved = OptimizerAccess(self.value).snapshot()

    def restore(self) -> None:
        OptimizerAccess(self.value).restore(self._saved)

    def _broadcast(self, root: int) -> None:
        broadcast_optimizer_state(self.value, root)

    def _outline(self) -> Outline:
        outline = OptimizerAccess(self.value).outline(is_root=False)
        parts = {part: None if text == "lazy" else text for part, text in outline.items()}
        return {"the class": type(self.value).__name__, **parts}

    def _export_commit(self) -> Any:
        return tensor_pickling.dumps(self._saved, OptimizerAccess(self.value).parameters)

    def _import_commit(self, exported: Any) -> None:
        data, tensors = exported
        self._saved = tensor_pickling.loads(data, tensors, OptimizerAccess(self.value).parameters)


class SamplerStateHandler(_PortableHandler):
    """The handler of a sampler, and of any other object that has `load_state_dict`."""

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def _broadcast(self, root: int) -> None:
        state_dict = pickling.broadcast(self.value.state_dict(), root, "elastic.state")
        self.value.load_state_dict(state_dict)

    def _outline(self) -> Outline:
        is_sampler = isinstance(self.value, ElasticSampler)
        return {"the number of samples": str(len(self.value.dataset))} if is_sampler else {}


_PORTABLE_HANDLERS = ModelStateHandler, OptimizerStateHandler, SamplerStateHandler

_MakeHandler = Callable[[Any], StateHandler]
_registry: list[tuple[type, _MakeHandler]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, _MakeHandler]]:
    """Returns the pairs of a type and its handler's class. A value gets the first that matches."""
    return _registry


def set_handler_registry(registry: list[tuple[type, _MakeHandler]]) -> None:
    """Replaces the list that `get_handler_registry` returns. Existing handlers stay."""
    global _registry
    _registry = registry


def _handler_class_for(value: object) -> _MakeHandler | None:
    for kind, handler_class in _registry:
        if isinstance(value, kind):
            return handler_class
    return SamplerStateHandler if hasattr(value, "load_state_dict") else None


class TorchState(ObjectState):
    """The state of a model, an optimizer and any other values, which become attributes.

    A value that has a handler or `load_state_dict` is restored in place, and is saved at once when
    it is assigned to one of these attributes. Any other value is restored by replacing it.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        given = {"model": model, "optimizer": optimizer, **kwargs}
        super().__init__(**{k: v for k, v in given.items() if _handler_class_for(v) is None})
        self._handlers: dict[str, StateHandler] = {}
        for name, value in given.items():
            self._track(name, value)
        vars(self).update(given)
        self.save()

    def __setattr__(self, name: str, value: Any) -> None:
        is_constructed = "_handlers" in vars(self)
        if is_constructed and (name in self._handlers or name in self._saved):
            self._track(name, value)
            if name in self._handlers:
                self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def _track(self, name: str, value: Any) -> None:
        """Gives an attribute the handler that suits its value, or leaves it to `ObjectState`."""
        make, handler = _handler_class_for(value), self._handlers.get(name)
        if handler is not None and type(value) is type(handler.value):
            return
        if make is not None:
            self._handlers[name] = make(value)
            self._saved.pop(name, None)
        elif handler is not None:
            del self._handlers[name]
            self._saved[name] = copy.deepcopy(value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def on_reset(self) -> None:
        for handler in self._handlers.values():
            if isinstance(handler.value, torch.nn.Module | torch.optim.Optimizer):
                handler.value.zero_grad()
            elif isinstance(handler, SamplerStateHandler):
                # Loading makes a sampler divide the remaining samples among the present ranks.
                handler.value.load_state_dict(copy.deepcopy(handler.value.state_dict()))
        super().on_reset()

    def _portable_handlers(self) -> dict[str, _PortableHandler]:
        return {
            name: handler
            for name, handler in self._handlers.items()
            if isinstance(handler, _PortableHandler) and type(handler) in _PORTABLE_HANDLERS
        }

    def _is_portable(self) -> bool:
        return super()._is_portable() and len(self._portable_handlers()) == len(self._handlers)

    def _outline(self) -> dict[str, str | None]:
        outline = super()._outline()
        for name, handler in self._handlers.items():
            outline[f"the attribute {name!r}"] = "an object that is restored in place"
            if isinstance(handler, _PortableHandler):
                outline |= {
                    f"{part} of {name!r}": text for part, text in handler._outline().items()
                }
        return outline

    def _keys_of_contents(self) -> set[Hashable]:
        keys: set[Hashable] = set()
        for value in (handler.value for handler in self._handlers.values()):
            if isinstance(value, torch.nn.Module):
                keys.update(dict(ModuleAccess(value).contents()))
            elif isinstance(value, torch.optim.Optimizer):
                keys.update(dict(OptimizerAccess(value).contents()))
        return keys

    def _export_commit(self) -> dict[str, Any]:
        commits = {name: each._export_commit() for name, each in self._portable_handlers().items()}
        return super()._export_commit() | {"handlers": commits}

    def _import_commit(self, exported: dict[str, Any]) -> None:
        for name, handler in self._portable_handlers().items():
            handler._import_commit(exported["handlers"][name])
        super()._import_commit(exported)

    def _broadcast(self, root: int) -> None:
        portable = self._portable_handlers()
        for name, handler in self._handlers.items():
            if name in portable:
                portable[name]._broadcast(root)
            else:
                handler.sync()  # A state that is not portable is synced only from rank 0.
        super()._broadcast(root)
