/* cc predict.c -I build -L build -lmodel -Wl,-rpath,build -o predict */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "model.h"

int main(void) {
    const char *town = "Oslo";
    /* The columns are age, visits and town. NaN is a missing value. */
    double rows[2][MODEL_COLUMN_COUNT] = {
        {61, 1, model_encode_category(2, town, strlen(town))},
        {23, 6, NAN},
    };
    int64_t class_indices[2];
    double probabilities[2][MODEL_PROBABILITY_COUNT];

    model_context *context = model_create_context();
    int status = model_predict(context, rows[0], 2, 0, class_indices);
    if (status == MODEL_OK) {
        status = model_predict_proba(context, rows[0], 2, probabilities[0]);
    }
    if (status == MODEL_OK) {
        for (int row = 0; row < 2; row++) {
            printf("class %d, probability %.4f\n", (int)class_indices[row], probabilities[row][1]);
        }
    } else {
        fprintf(stderr, "error: %s\n", model_get_error(context));
    }
    model_free_context(context);
    return status;
}
