"""Requests to the API, and what its errors must look like."""

from tests.worker.services import small_model

MODEL = small_model()


def post(client, route="/v1/compile", accept="*/*", headers=None, **fields):
    """Bytes go as files, and all else as text. A list repeats its field."""
    fields = {name: value for name, value in ({"model": MODEL} | fields).items() if value is not None}
    parts = [
        (name, ("a file", value) if isinstance(value, bytes) else (None, str(value)))
        for name, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    return client.post(route, files=parts, headers={"Accept": accept, **(headers or {})})


def assert_problem(response, status, code, cause=""):
    body = response.json()
    assert (response.status_code, body["status"], body["code"]) == (status, status, code)
    assert response.headers["content-type"] == "application/problem+json"
    assert cause in body["detail"]
    assert cause in response.headers["x-error"]
