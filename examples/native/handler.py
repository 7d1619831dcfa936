"""An AWS Lambda handler behind a function URL or API Gateway. Deploy it with model.py, libmodel.so and NumPy.

The request body is {"rows": [{"age": 61, "visits": 1, "town": "Oslo"}, ...]}.
"""

import base64
import json
from typing import Any

import model


def handle_request(event: dict[str, Any], context: object) -> dict[str, Any]:
    try:
        body = base64.b64decode(event["body"]) if event.get("isBase64Encoded") else event["body"]
        rows = json.loads(body)["rows"]
    except (KeyError, TypeError, ValueError):  # fmt: skip
        return _make_response(400, {"error": 'the body must be a JSON object with "rows".'})
    try:
        labels, probabilities = model.predict(rows, exact=True), model.predict_proba(rows)
    except ValueError as error:
        return _make_response(400, {"error": str(error)})
    return _make_response(200, {"labels": labels.tolist(), "probabilities": probabilities.tolist()})


def _make_response(status: int, body: dict[str, Any]) -> dict[str, Any]:
    return {"statusCode": status, "headers": {"Content-Type": "application/json"}, "body": json.dumps(body)}
