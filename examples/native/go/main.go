// Run with: go run go/main.go
package main

// #cgo CFLAGS: -I${SRCDIR}/../build
// #cgo LDFLAGS: -L${SRCDIR}/../build -lmodel -Wl,-rpath,${SRCDIR}/../build
// #include <stdlib.h>
// #include "model.h"
import "C"

import (
	"fmt"
	"log"
	"math"
	"unsafe"
)

func encodeCategory(columnIndex int, category string) C.double {
	text := C.CString(category)
	defer C.free(unsafe.Pointer(text))
	return C.model_encode_category(C.int32_t(columnIndex), text, C.int64_t(len(category)))
}

func main() {
	// A context serves one goroutine at a time.
	context := C.model_create_context()
	defer C.model_free_context(context)

	// The columns are age, visits and town. NaN is a missing value.
	rows := [2][C.MODEL_COLUMN_COUNT]C.double{
		{61, 1, encodeCategory(2, "Oslo")},
		{23, 6, C.double(math.NaN())},
	}
	var classIndices [2]C.int64_t
	var probabilities [2][C.MODEL_PROBABILITY_COUNT]C.double
	if C.model_predict(context, &rows[0][0], 2, 0, &classIndices[0]) != C.MODEL_OK ||
		C.model_predict_proba(context, &rows[0][0], 2, &probabilities[0][0]) != C.MODEL_OK {
		log.Fatal(C.GoString(C.model_get_error(context)))
	}
	for row := range rows {
		fmt.Printf("class %d, probability %.4f\n", classIndices[row], probabilities[row][1])
	}
}
