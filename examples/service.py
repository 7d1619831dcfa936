"""An HTTP scoring service for a `.ede` file. It needs FastAPI and Uvicorn.

EDE_MODEL=model.ede uvicorn --factory --app-dir examples service:create_app
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import ede

MAX_BODY_BYTES, MAX_ROWS = 8 * 2**20, 10_000

Value = bool | int | float | str | None
Row = dict[str, Value] | list[Value]


class Batch(BaseModel):
    """Each row is an object by column name, or a list in column order. `null` is a missing value."""

    rows: list[Row] = Field(max_length=MAX_ROWS)
    exact: bool = False
    probabilities: bool = False
    reasons: int = Field(0, ge=0)


def convert_to_mapping(predictor: ede.Predictor, row: Row) -> Row:
    """Turn a list into a mapping. Without names, boosters read a category's number as its code."""
    names = predictor.feature_names_in_
    if isinstance(row, list) and names is not None:
        if len(row) != len(names):
            raise ede.InputError(f"the model takes {len(names)} columns, but the row has {len(row)}.")
        return dict(zip(names, row, strict=True))
    return row


def score_batch(predictor: ede.Predictor, batch: Batch) -> dict[str, Any]:
    # Probabilities and reasons come from the full model, so the labels beside them must too.
    exact = batch.exact or batch.probabilities or batch.reasons > 0
    rows, predictions = [], []
    for index, row in enumerate(batch.rows):
        try:
            rows.append(convert_to_mapping(predictor, row))
            predictions.append(predictor.predict_one(rows[-1], exact=exact))
        except ede.InputError as error:
            raise ede.InputError(f"row {index}, {str(error).removeprefix('row 0, ')}") from None
    reply: dict[str, Any] = {"predictions": predictions}
    if batch.probabilities:
        reply["classes"] = predictor.sequence.head.printable_classes
        reply["probabilities"] = [predictor.predict_proba_one(row).tolist() for row in rows]
    if batch.reasons:
        reasons = predictor.predict_reasons(rows, batch.reasons)
        reply["reasons"] = [
            [{"column": column, "contribution": value} for column, value in zip(*row, strict=True)]
            for row in zip(reasons.columns.tolist(), reasons.contributions.tolist(), strict=True)
        ]
    return reply


async def send_example_request(app: FastAPI, predictor: ede.Predictor) -> None:
    """Call the application in-process, so that FastAPI's lazy set-up does not delay the first client."""
    row = [(column.levels or [1.0])[0] for column in predictor.sequence.schema.columns]
    headers = [(b"content-type", b"application/json")]

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": json.dumps({"rows": [row], "exact": True}).encode()}

    async def discard(message: Any) -> None:
        pass

    await app(
        {"type": "http", "method": "POST", "path": "/predict", "query_string": b"", "headers": headers},
        receive,
        discard,
    )


def create_app() -> FastAPI:
    # FastAPI answers requests on several threads. They share one predictor, and so one guard.
    predictor = ede.load(os.environ["EDE_MODEL"], threads=1)

    @asynccontextmanager
    async def warm_up(app: FastAPI) -> AsyncIterator[None]:
        predictor.warm_up()
        await send_example_request(app, predictor)
        yield

    app = FastAPI(title="EDE scoring service", lifespan=warm_up)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)

    @app.post("/predict")
    def predict(batch: Batch) -> dict[str, Any]:
        try:
            return score_batch(predictor, batch)
        except ede.EdeError as error:
            raise HTTPException(422, str(error)) from None

    @app.get("/health")
    def get_health() -> dict[str, Any]:
        # Still 200 after a trip: predictions are now exact, and a restart would only bring early exit back.
        guard = predictor.guard
        return {"status": "drifted" if guard.tripped else "ok", "guard": asdict(guard)}

    return app
