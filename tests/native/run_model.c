/* run_model LIBRARY ROW_COUNT COLUMN_COUNT ITEMSIZE WIDTH...
 * Reads rows.bin, and writes METHOD.bin for each method whose WIDTH is not 0. Prints the CPU variant.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); }

static const char *METHODS[] = {"predict", "predict_exact", "predict_values", "predict_proba", "predict_contributions"};

static void *find_function(void *library, const char *name, const char *suffix) {
    char symbol[64];
    snprintf(symbol, sizeof symbol, "model_%s%s", name, suffix);
    void *function = dlsym(library, symbol);
    CHECK(function);
    return function;
}

int main(int argument_count, char **arguments) {
    CHECK(argument_count == 10);
    void *library = dlopen(arguments[1], RTLD_NOW);
    CHECK(library);
    int64_t row_count = atoll(arguments[2]), itemsize = atoll(arguments[4]);
    size_t value_count = row_count * atoll(arguments[3]);
    void *rows = malloc(value_count * itemsize);
    FILE *input = fopen("rows.bin", "rb");
    CHECK(fread(rows, itemsize, value_count, input) == value_count);
    fclose(input);

    void *context = ((void *(*)(void))find_function(library, "create_context", ""))();
    for (int method = 0; method < 5; method++) {
        size_t output_count = row_count * atoll(arguments[5 + method]);
        void *output = malloc(8 * output_count);
        void *function = find_function(library, METHODS[method < 2 ? 0 : method], itemsize == 4 ? "_f32" : "");
        int status = method < 2
            ? ((int (*)(void *, void *, int64_t, int, void *))function)(context, rows, row_count, method, output)
            : ((int (*)(void *, void *, int64_t, void *))function)(context, rows, row_count, output);
        fputs(((const char *(*)(void *))find_function(library, "get_error", ""))(context), stderr);
        CHECK(status == (output_count ? 0 : 3));
        char path[64];
        snprintf(path, sizeof path, "%s.bin", METHODS[method]);
        FILE *file = fopen(path, "wb");
        CHECK(fwrite(output, 8, output_count, file) == output_count);
        fclose(file);
        free(output);
    }
    puts(((const char *(*)(void))find_function(library, "get_cpu_variant", ""))());
    ((void (*)(void *))find_function(library, "free_context", ""))(context);
    free(rows);
    return dlclose(library);
}
