"""The bodies of HTTP inference: JSON, followed by raw tensors under the binary tensor extension."""

import json
from typing import Any

import orjson

from gpuemb.serving.service import MODEL_VERSION
from gpuemb.serving.tensors import (
    DATATYPES,
    TEXT,
    InferReply,
    InferRequest,
    TensorSpec,
    check_tensor_count,
    number_type,
    pack_numbers,
    pack_texts,
    shown,
    timeout_seconds,
)

JSON_LENGTH = "Inference-Header-Content-Length"
_KINDS = {str: "a string", list: "an array", dict: "an object", int: "a whole number", bool: "true or false"}
# By NumPy's kind. A float for an id has lost digits, and null is a missing number.
_VALUE_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float, type(None)}, TEXT: {str}}


class Exchange:
    """One request, and the form in which it asked for its reply."""

    def __init__(self, model: str, version: str, body: bytes, json_length: str | None) -> None:
        self._model, self._version, self._body, self._json_length = model, version, body, json_length

    def parse(self) -> InferRequest:
        header = self._parse_header()
        parameters = _field(header, "parameters", dict, {})
        tensors, outputs = _field(header, "inputs", list), _field(header, "outputs", list, [])
        check_tensor_count(max(len(tensors), len(outputs)))
        inputs = tuple(map(_spec, tensors))
        contents = [*map(self._contents, inputs, tensors)]
        if self._read != len(self._body):
            raise ValueError(f"the body has {len(self._body) - self._read:,} bytes that no binary_data_size claims")
        self._all_binary = _field(parameters, "binary_data_output", bool, False)
        self._is_binary = {
            _field(output, "name", str): _field(
                _field(output, "parameters", dict, {}), "binary_data", bool, self._all_binary
            )
            for output in outputs
        }
        id, timeout = _field(header, "id", str, ""), timeout_seconds(parameters.get("timeout", 0))
        return InferRequest(self._model, self._version, id, inputs, contents, [*self._is_binary], timeout)

    def _parse_header(self) -> Any:
        length = str(len(self._body)) if self._json_length is None else self._json_length
        if not length.isdecimal() or len(length) > 20 or int(length) > len(self._body):
            raise ValueError(f"{JSON_LENGTH} must be from 0 to the body's {len(self._body):,}, got {shown(length)}")
        self._read = int(length)
        try:
            return json.loads(self._body[: self._read])
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the request is not valid JSON: {error}") from None

    def _contents(self, spec: TensorSpec, tensor: dict[str, Any]) -> bytes:
        parameters = _field(tensor, "parameters", dict, {})
        if "binary_data_size" not in parameters:
            return _pack(spec, _field(tensor, "data", list))
        size, start = _field(parameters, "binary_data_size", int), self._read
        if not 0 <= size <= len(self._body) - start:
            raise ValueError(f"the body does not hold the {shown(size)} bytes of input {shown(spec.name)}")
        self._read += size
        return self._body[start : self._read]

    def render(self, request: InferRequest, reply: InferReply) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if raw tensors follow."""
        outputs, tails = [], []
        for name, values in reply.outputs.items():
            output: dict[str, Any] = {"name": _text(name), "datatype": DATATYPES[values.dtype], "shape": values.shape}
            if self._is_binary.get(name, self._all_binary):
                tails.append(values.tobytes())
                output["parameters"] = {"binary_data_size": values.nbytes}
            else:
                output["data"] = values.ravel()
            outputs.append(output)
        header = {
            "model_name": _text(request.model),
            "model_version": MODEL_VERSION,
            **({"id": _text(request.id)} if request.id else {}),
            "parameters": {"version": reply.version},
            "outputs": outputs,
        }
        text = orjson.dumps(header, option=orjson.OPT_SERIALIZE_NUMPY)  # NaN and infinity become null
        return b"".join([text, *tails]), len(text) if tails else None


def _field(parent: Any, name: str, kind: type, default: Any = None) -> Any:
    if type(parent) is not dict:
        raise ValueError(f"expected a JSON object with {name!r}, got {_KINDS.get(type(parent), 'another value')}")
    value = default if parent.get(name) is None else parent[name]
    if type(value) is not kind:
        raise ValueError(f"{name!r} must be given as {_KINDS[kind]}")
    return value


def _spec(tensor: Any) -> TensorSpec:
    name, shape = _field(tensor, "name", str), _field(tensor, "shape", list)[:8]
    if not all(type(size) is int and abs(size) < 2**63 for size in shape):
        raise ValueError(f"the shape of input {shown(name)} must hold whole numbers")
    return TensorSpec(name, _field(tensor, "datatype", str), tuple(shape))


def _pack(spec: TensorSpec, values: list[Any]) -> bytes:
    if len(spec.shape) == 2 and all(type(row) is list and len(row) == 1 for row in values):
        values = [row[0] for row in values]
    allowed = _VALUE_TYPES[TEXT if spec.datatype == TEXT else number_type(spec).kind]
    if wrong := {*map(type, values)} - allowed:
        raise ValueError(f"input {shown(spec.name)} is {spec.datatype}, but its data holds a {wrong.pop().__name__}")
    return pack_texts(text.encode() for text in values) if spec.datatype == TEXT else pack_numbers(spec, values)


def _text(text: str) -> orjson.Fragment:
    """orjson refuses the lone surrogates that JSON allows."""
    return orjson.Fragment(json.dumps(text))
