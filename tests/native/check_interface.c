/* Links two libraries, `model` (the churn classifier) and `strict` (a regressor that refuses missing values and
 * unseen categories), and checks their argument errors and their use from several threads.
 */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"
#include "strict.h"

#define CHECK(condition) if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); }

enum { ROW_COUNT = 300, THREAD_COUNT = 4 };

static double rows[ROW_COUNT * MODEL_COLUMN_COUNT];
static double expected_probabilities[ROW_COUNT * MODEL_PROBABILITY_COUNT];

/* Heap buffers of the exact size let valgrind see any access past their ends. */
static void *predict_in_own_context(void *unused) {
    model_context *context = model_create_context();
    for (int count = 1; count <= ROW_COUNT; count = 2 * count + 1) {
        int value_count = count * MODEL_COLUMN_COUNT;
        double *doubles = memcpy(malloc(8 * value_count), rows, 8 * value_count);
        float *floats = malloc(4 * value_count);
        for (int i = 0; i < value_count; i++) floats[i] = doubles[i];
        int64_t *indices = malloc(8 * count);
        double *probabilities = malloc(8 * count * MODEL_PROBABILITY_COUNT);
        double *contributions = malloc(8 * count * MODEL_CONTRIBUTION_COUNT);

        CHECK(model_predict(context, doubles, count, 0, indices) == MODEL_OK);
        CHECK(model_predict_f32(context, floats, count, 1, indices) == MODEL_OK);
        CHECK(model_predict_proba(context, doubles, count, probabilities) == MODEL_OK);
        CHECK(memcmp(probabilities, expected_probabilities, 8 * count * MODEL_PROBABILITY_COUNT) == 0);
        CHECK(model_predict_contributions_f32(context, floats, count, contributions) == MODEL_OK);
        for (int row = 0; row < count; row++) {
            double margin = 0;
            for (int i = 0; i < MODEL_CONTRIBUTION_COUNT; i++) margin += contributions[row * MODEL_CONTRIBUTION_COUNT + i];
            CHECK(fabs(1 / (1 + exp(-margin)) - probabilities[2 * row + 1]) < 1e-5);
            CHECK(indices[row] == (probabilities[2 * row + 1] > 0.5));
        }
        free(doubles), free(floats), free(indices), free(probabilities), free(contributions);
    }
    model_free_context(context);
    return unused;
}

static void check_invalid_arguments(model_context *context) {
    int64_t indices[2];
    CHECK(model_predict(NULL, rows, 1, 0, indices) == MODEL_INVALID_ARGUMENT);
    CHECK(strstr(model_get_error(NULL), "context is NULL"));
    CHECK(model_predict(context, NULL, 1, 0, indices) == MODEL_INVALID_ARGUMENT);
    CHECK(strstr(model_get_error(context), "rows is NULL"));
    CHECK(model_predict(context, (double *)((char *)rows + 1), 1, 0, indices) == MODEL_INVALID_ARGUMENT);
    CHECK(model_predict(context, rows, 1, 0, NULL) == MODEL_INVALID_ARGUMENT);
    CHECK(model_predict(context, rows, -1, 0, indices) == MODEL_INVALID_ARGUMENT);
    CHECK(strstr(model_get_error(context), "row_count is -1"));
    CHECK(model_predict(context, rows, INT64_MAX, 0, indices) == MODEL_INVALID_ARGUMENT);
    CHECK(model_predict_proba(context, rows, 2, rows + 1) == MODEL_INVALID_ARGUMENT);
    CHECK(model_predict(context, NULL, 0, 0, NULL) == MODEL_OK);
    CHECK(strcmp(model_get_error(context), "") == 0);
    CHECK(model_is_guard_tripped(NULL) == 0);
    model_free_context(NULL);

    double extremes[] = {INFINITY, -1e308, 1e300, NAN, -INFINITY, -7};
    CHECK(model_predict(context, extremes, 2, 0, indices) == MODEL_OK);
    CHECK(isnan(model_encode_category(2, "Paris", 5)) && isnan(model_encode_category(2, NULL, 0)));
    CHECK(isnan(model_encode_category(-1, "Oslo", 4)) && isnan(model_encode_category(3, "Oslo", 4)));
    double row[] = {model_encode_category(0, "40", 2), 1, model_encode_category(2, "Oslo", -1)};
    CHECK(model_predict(context, row, 1, 0, indices) == MODEL_REFUSED_VALUE);
    CHECK(strstr(model_get_error(context), "row 0, column 'age'"));
}

static void check_refused_values(void) {
    strict_context *context = strict_create_context();
    double code = strict_encode_category(1, "30", 2), values[2];
    CHECK(code == 2 && strict_encode_category(1, "30.00", 5) == 2 && strict_encode_category(1, "-2.50", 5) == 0);
    double valid[] = {0.5, code, 0.5, code}, missing[] = {0.5, code, NAN, code};
    CHECK(strict_predict_values(context, valid, 2, values) == STRICT_OK && values[0] == values[1]);
    CHECK(strict_predict_values(context, missing, 2, values) == STRICT_REFUSED_VALUE);
    CHECK(strstr(strict_get_error(context), "row 1, ") && strstr(strict_get_error(context), "is missing"));
    const char *refused_texts[] = {"3", "030", "3e1", "", "-", "30.0.0"};
    for (int i = 0; i < 6; i++) {
        float row[] = {0.5, strict_encode_category(1, refused_texts[i], strlen(refused_texts[i]))};
        CHECK(strict_predict_values_f32(context, row, 1, values) == STRICT_REFUSED_VALUE);
        CHECK(strstr(strict_get_error(context), "%s%n") && strstr(strict_get_error(context), "encode_category"));
    }
    CHECK(strict_predict_proba(context, valid, 1, values) == STRICT_UNSUPPORTED);
    CHECK(strstr(strict_get_error(context), "regressor"));
    strict_free_context(context);
}

int main(void) {
    const char *towns[] = {"Bern", "Köln", "Oslo"};
    for (int row = 0; row < ROW_COUNT; row++) {
        rows[3 * row] = row % 10 ? 20 + row / 8.0 : NAN;
        rows[3 * row + 1] = row % 7;
        rows[3 * row + 2] = model_encode_category(2, towns[row % 3], strlen(towns[row % 3]));
        CHECK(rows[3 * row + 2] >= 0);
    }
    model_context *context = model_create_context();
    CHECK(model_predict_proba(context, rows, ROW_COUNT, expected_probabilities) == MODEL_OK);
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++) pthread_create(&threads[i], NULL, predict_in_own_context, NULL);
    check_invalid_arguments(context);
    check_refused_values();
    for (int i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
    CHECK(strstr(model_get_metadata(), "\"leaves\"") && !strstr(strict_get_metadata(), "\"leaves\""));
    model_free_context(context);
    return 0;
}
