"""The multipart form that both ways to submit a job take."""

from dataclasses import dataclass

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from app.api.errors import ApiError
from app.api.model_check import check_model
from compiler.target.settings import KEYS, MAX_CONFIG_BYTES, SWITCHES, ResolvedConfig, read_config
from compiler.target.values import check_keys, quote
from worker.settings import Limits

_MULTIPART = "multipart/form-data"
_HOW = "With curl: -F model=@model.tflite"
_FIELDS = {
    "model": {"type": "string", "format": "binary", "description": "a quantised .tflite file"},
    "config": {"type": "string", "format": "binary", "description": "JSON or a Vela .ini, as a file or as text"},
    **{key: {"type": "boolean" if key in SWITCHES else "string", "description": text} for key, text in KEYS.items()},
}
# Swagger UI would send the word "string" for every text field that has no example.
_PROPERTIES = {
    name: field | {"examples": [""]} if name in KEYS and name not in SWITCHES else field
    for name, field in _FIELDS.items()
}
_SCHEMA = {"type": "object", "required": ["model"], "properties": _PROPERTIES, "additionalProperties": False}
REQUEST_BODY = {
    "required": True,
    "description": "Fields win over the config. An empty field counts as not given.",
    "content": {_MULTIPART: {"schema": _SCHEMA}},
}


@dataclass(frozen=True)
class Submission:
    model: bytes
    resolved: ResolvedConfig


async def read_submission(request: Request, limits: Limits) -> Submission:
    if not request.headers.get("content-type", "").lower().startswith(_MULTIPART):
        raise ApiError(415, "unsupported_media_type", f"Send the model as {_MULTIPART}. {_HOW}")
    async with request.form(max_files=16, max_fields=256, max_part_size=MAX_CONFIG_BYTES) as form:
        return await run_in_threadpool(_read_form, form, limits)


def _read_form(form: FormData, limits: Limits) -> Submission:
    fields: dict[str, UploadFile | str] = {}
    for name, value in form.multi_items():
        # A browser sends a file input that was left alone as an empty file with no name.
        if not (value.strip() if isinstance(value, str) else value.filename or value.size):
            continue
        if name in fields:
            raise ApiError(422, "invalid_request", f"The field {quote(name)} is given twice. Send it once.")
        fields[name] = value
    model, config = fields.pop("model", None), fields.pop("config", None)
    if model is None:
        raise ApiError(422, "model_missing", f"The form has no file in a field named model. {_HOW}")
    if isinstance(model, str):
        raise _not_a_file("model", model)
    check_keys(fields, _FIELDS, "the form")
    for name, value in fields.items():
        if not isinstance(value, str):
            raise ApiError(422, "invalid_request", f"The field {name} is a file. Send it as text, or inside config.")
    resolved = read_config(_config_bytes(config), fields)
    data = model.file.read()
    check_model(data, limits)
    return Submission(data, resolved)


def _config_bytes(config: UploadFile | str | None) -> bytes | None:
    if not isinstance(config, str):
        return config.file.read(MAX_CONFIG_BYTES + 1) if config else None
    if not any(mark in config for mark in "{[\n"):
        raise _not_a_file("config", config)
    return config.encode()


def _not_a_file(name: str, text: str) -> ApiError:
    cure = f"With curl, put @ before the path: -F {name}=@PATH"
    return ApiError(422, "file_expected", f"The field {name} holds the text {quote(text)}, not a file. {cure}")
