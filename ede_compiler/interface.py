"""The C functions of a library. The header and the exported symbols are both generated from this table."""

from typing import NamedTuple

from ede_compiler.c_api.layout import Method

CONTEXT_TYPE = "{name}_context *"


class Parameter(NamedTuple):
    c_type: str
    name: str


class CFunction(NamedTuple):
    """`kernel` is a function in `c_api`, as "module.name". It receives the `Library`, then `arguments`.

    arguments: each is a constant or the name of a parameter. By default, the parameters in order.
    """

    name: str
    return_type: str
    parameters: tuple[Parameter, ...]
    kernel: str
    comment: str
    arguments: tuple[int | str, ...] | None = None

    @property
    def kernel_arguments(self) -> list[int | Parameter]:
        parameters = {parameter.name: parameter for parameter in self.parameters}
        return [parameters[a] if isinstance(a, str) else a for a in self.arguments or parameters]


_CONTEXT = Parameter(CONTEXT_TYPE, "context")


def _declare_predictions(method: Method, output: Parameter, comment: str) -> list[CFunction]:
    """Return the function for `method` on doubles, and its overload for floats."""
    has_exact, functions = method == Method.PREDICT, []
    for suffix, c_type, itemsize in ("", "double", 8), ("_f32", "float", 4):
        inputs = _CONTEXT, Parameter(f"const {c_type} *", "rows"), Parameter("int64_t", "row_count")
        functions.append(
            CFunction(
                method.name.lower() + suffix,
                "int",
                (*inputs, *[Parameter("int", "exact")] * has_exact, output),
                "prediction.predict",
                "" if suffix else comment,
                (
                    method.value,
                    itemsize,
                    "context",
                    "rows",
                    "row_count",
                    "exact" if has_exact else 1,
                    output.name,
                ),
            )
        )
    return functions


LOAD_FUNCTION = CFunction("select_variant", "void", (), "contexts.select_variant", "")
"""Not exported: the dynamic loader calls it, if the target has several variants."""

C_FUNCTIONS = (
    CFunction(
        "create_context",
        CONTEXT_TYPE,
        (),
        "contexts.create_context",
        "Returns a new context, or NULL if memory is exhausted. A context holds the working memory and the "
        "drift guard of one thread at a time. Reuse it for many calls.",
    ),
    CFunction("free_context", "void", (_CONTEXT,), "contexts.free_context", "Frees a context. Ignores NULL."),
    *_declare_predictions(
        Method.PREDICT,
        Parameter("int64_t *", "class_indices"),
        "Writes {NAME}_LABEL_COUNT class indices per row: 1, or a 0 or 1 for each label of a multi-label "
        "model. Uses early exit, unless `exact` is non-zero or the context's guard has tripped.",
    ),
    *_declare_predictions(
        Method.PREDICT_VALUES,
        Parameter("double *", "values"),
        "Writes {NAME}_VALUE_COUNT values per row: a regressor's predictions, or a classifier's raw margins.",
    ),
    *_declare_predictions(
        Method.PREDICT_PROBA,
        Parameter("double *", "probabilities"),
        "Writes {NAME}_PROBABILITY_COUNT probabilities per row, in the order of the classes.",
    ),
    *_declare_predictions(
        Method.PREDICT_CONTRIBUTIONS,
        Parameter("double *", "contributions"),
        "Writes {NAME}_CONTRIBUTION_COUNT SHAP values per row. For each output: one per column, then the "
        "expected value.",
    ),
    CFunction(
        "encode_category",
        "double",
        (
            Parameter("int32_t", "column_index"),
            Parameter("const char *", "utf8"),
            Parameter("int64_t", "length"),
        ),
        "categories.encode_category",
        "Returns the value that stands for a category in a row, given `length` bytes of its text, or NULL "
        'if it is missing. Numeric categories are written as plain decimals, such as "3" or "-0.5". For a '
        "category that the model refuses, or a column that has none, it returns a marked NaN, for which the "
        "predicting functions return {NAME}_REFUSED_VALUE. Thread-safe.",
    ),
    CFunction(
        "get_metadata",
        "const char *",
        (),
        "prediction.get_metadata",
        "Returns a static JSON object with the model's columns, classes and report.",
    ),
    CFunction(
        "get_error",
        "const char *",
        (_CONTEXT,),
        "prediction.get_error",
        'Returns the message of the context\'s last call, or "" if it succeeded. Valid until its next call.',
    ),
    CFunction(
        "is_guard_tripped",
        "int",
        (_CONTEXT,),
        "prediction.is_guard_tripped",
        "Returns 1 if the context's guard has detected drift and disabled early exit.",
    ),
    CFunction(
        "get_cpu_variant",
        "const char *",
        (),
        "contexts.get_cpu_variant",
        'Returns the code that was selected on loading: "avx512", "avx2", "baseline" or "neon".',
    ),
)
