"""Runs on a real local Spark, which needs Java."""

import os
import sys
import warnings

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from pyspark.sql import SparkSession
from sklearn.ensemble import RandomForestRegressor

import ede
from ede.integrations.spark import predict_spark
from support.deployment import (
    fit_churn_pipeline,
    generate_customers,
    make_churn_predictor,
    make_miscalibrated_predictor,
)

pytestmark = pytest.mark.cluster

ROWS = generate_customers(4000).reset_index(names="id")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        settings = {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.sql.execution.arrow.maxRecordsPerBatch": "700",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
        session = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
        yield session
        session.stop()


@pytest.fixture(scope="module")
def frame(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    ROWS.to_parquet(path)
    return spark.read.parquet(str(path)).select("town", "id", "visits", "age")


def collect_column(frame, column="prediction"):
    return [row[column] for row in sorted(frame.collect(), key=lambda row: row["id"])]


def test_labels_match_local_with_nulls_categories_and_empty_partitions(frame, tmp_path):
    path = tmp_path / "model.ede"
    make_churn_predictor().save(path)
    repartitioned = frame.repartition(9, "town")
    assert 0 in repartitioned.rdd.glom().map(len).collect()
    scored = predict_spark(repartitioned, path, guard=False)
    os.remove(path)
    assert scored.dtypes == [*frame.dtypes, ("prediction", "string")]
    assert collect_column(scored) == make_churn_predictor(guard=False).predict(ROWS).tolist()


def test_exact_mode_and_empty_frame(frame):
    assert (
        collect_column(predict_spark(frame, make_miscalibrated_predictor(), exact=True))
        == make_churn_predictor().predict(ROWS, exact=True).tolist()
    )
    assert predict_spark(frame.where("id < 0"), make_churn_predictor()).collect() == []


@pytest.mark.parametrize(
    ("kind", "target", "dtype"),
    [
        (LGBMClassifier, ROWS["visits"].clip(1, 3), "bigint"),
        (LGBMClassifier, ROWS["age"] > 40, "boolean"),
        (LGBMRegressor, ROWS["visits"] / 3, "double"),
    ],
)
def test_unnamed_model_uses_features_argument(frame, kind, target, dtype):
    X = ROWS[["age", "visits"]].to_numpy()
    model = kind(n_estimators=4, n_jobs=1, verbose=-1).fit(X, target)
    scored = predict_spark(frame, ede.convert(model), features=["age", "visits"], column="answer")
    assert scored.dtypes[-1] == ("answer", dtype)
    np.testing.assert_allclose(collect_column(scored, "answer"), model.predict(X).astype(float))


def test_drift_warning_reaches_driver_once(frame):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not any(
            collect_column(predict_spark(frame, make_churn_predictor(), guard_column="drifted"), "drifted")
        )
        assert not [warning for warning in caught if warning.category is ede.DriftWarning]
        scored = predict_spark(
            frame.repartition(3), make_miscalibrated_predictor(), guard_column="drifted"
        ).toPandas()
    assert len([warning for warning in caught if warning.category is ede.DriftWarning]) == 1
    after = scored[scored["drifted"]]
    assert len(after) > len(ROWS) / 2
    assert after["prediction"].tolist() == make_churn_predictor().predict(after, exact=True).tolist()


def test_passthrough_columns_are_unchanged(frame):
    extras = ["named_struct('a', id, 'b', array(town)) as nested", "timestamp_seconds(id) as seen"]
    wide = frame.limit(50).selectExpr("id", "town", "cast(age as decimal(9, 3)) as age", "visits", *extras)
    assert predict_spark(wide, make_churn_predictor()).drop("prediction").collect() == wide.collect()


def test_missing_column_is_refused_before_tasks_run(frame):
    with pytest.raises(ede.InputError, match="'age'"):
        predict_spark(frame.drop("age"), make_churn_predictor())
    with pytest.raises(ede.InputError, match="pandas"):
        predict_spark(ROWS, make_churn_predictor())


def test_column_names_with_dots_backticks_and_duplicates(frame):
    X = ROWS[["age", "visits"]].set_axis(["customer.age", "visits `total`"], axis=1)
    model = RandomForestRegressor(2, max_depth=3, random_state=0).fit(X, ROWS["id"] % 7)
    names = ["id", "note", "note", *X.columns]
    dotted = frame.select("id", "town", "town", "age", "visits").toDF(*names)
    scored = predict_spark(dotted, ede.convert(model), column="model.score")
    assert scored.columns == [*names, "model.score"]
    np.testing.assert_allclose(collect_column(scored, "model.score"), model.predict(X))


def test_probabilities_and_contributions_are_array_columns(frame):
    pipeline = fit_churn_pipeline()
    predictor = ede.convert(pipeline)
    scored = predict_spark(frame, predictor, method="predict_proba")
    scored = predict_spark(scored, predictor, method="predict_contributions", column="contributions")
    assert scored.dtypes[-2:] == [("prediction", "array<double>"), ("contributions", "array<double>")]
    np.testing.assert_allclose(collect_column(scored), pipeline.predict_proba(ROWS), atol=1e-12)
    np.testing.assert_allclose(
        collect_column(scored, "contributions"), predictor.predict_contributions(ROWS), atol=1e-5
    )
