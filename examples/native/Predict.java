// Java 22 or later. Run with: java --enable-native-access=ALL-UNNAMED Predict.java
import static java.lang.foreign.ValueLayout.*;

import java.lang.foreign.*;
import java.lang.invoke.MethodHandle;
import java.nio.file.Path;
import java.util.Locale;

public class Predict {
    static final SymbolLookup LIBRARY = SymbolLookup.libraryLookup(Path.of("build/libmodel.so"), Arena.global());
    static final MethodHandle CREATE_CONTEXT = bindFunction("create_context", FunctionDescriptor.of(ADDRESS));
    static final MethodHandle FREE_CONTEXT = bindFunction("free_context", FunctionDescriptor.ofVoid(ADDRESS));
    static final MethodHandle GET_ERROR = bindFunction("get_error", FunctionDescriptor.of(ADDRESS, ADDRESS));
    static final MethodHandle ENCODE_CATEGORY =
            bindFunction("encode_category", FunctionDescriptor.of(JAVA_DOUBLE, JAVA_INT, ADDRESS, JAVA_LONG));
    static final MethodHandle PREDICT =
            bindFunction("predict", FunctionDescriptor.of(JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG, JAVA_INT, ADDRESS));
    static final MethodHandle PREDICT_PROBA =
            bindFunction("predict_proba", FunctionDescriptor.of(JAVA_INT, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS));

    static MethodHandle bindFunction(String name, FunctionDescriptor descriptor) {
        return Linker.nativeLinker().downcallHandle(LIBRARY.find("model_" + name).orElseThrow(), descriptor);
    }

    public static void main(String[] arguments) throws Throwable {
        var context = (MemorySegment) CREATE_CONTEXT.invokeExact();
        try (var arena = Arena.ofConfined()) {
            var town = arena.allocateFrom("Oslo");
            var townCode = (double) ENCODE_CATEGORY.invokeExact(2, town, town.byteSize() - 1);
            // The columns are age, visits and town. NaN is a missing value.
            var rows = arena.allocateFrom(JAVA_DOUBLE, 61, 1, townCode, 23, 6, Double.NaN);
            var classIndices = arena.allocate(JAVA_LONG, 2);
            var probabilities = arena.allocate(JAVA_DOUBLE, 2 * 2);
            if ((int) PREDICT.invokeExact(context, rows, 2L, 0, classIndices) != 0
                    || (int) PREDICT_PROBA.invokeExact(context, rows, 2L, probabilities) != 0) {
                var message = (MemorySegment) GET_ERROR.invokeExact(context);
                throw new IllegalArgumentException(message.reinterpret(Long.MAX_VALUE).getString(0));
            }
            for (int row = 0; row < 2; row++) {
                System.out.printf(Locale.ROOT, "class %d, probability %.4f%n",
                        classIndices.getAtIndex(JAVA_LONG, row), probabilities.getAtIndex(JAVA_DOUBLE, 2 * row + 1));
            }
        } finally {
            FREE_CONTEXT.invokeExact(context);
        }
    }
}
