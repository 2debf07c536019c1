/* The Python binding for weighted sums of rows. */
#include "binding.h"

#include "../rows.h"

static int as_terms(PyObject *tuple, Terms *terms) {
    return PyArg_ParseTuple(tuple, "O&nO&O&n", as_address, &terms->source, &terms->stride,
                            as_address, &terms->picks, as_address, &terms->weights,
                            &terms->columns);
}

FUNCTION(rows_sum) {
    RowSum sum = {0};
    const char *dtype;
    PARSE("sO&nnnO&|O&", &dtype, as_address, &sum.out, &sum.stride, &sum.rows, &sum.width, as_terms,
          &sum.terms[0], as_terms, &sum.terms[1]);
    if (!arithmetic_find(&sum.arithmetic, dtype, "sum") ||
        !(sum.arithmetic.widen || !strcmp(dtype, "float32")))
        return PyErr_Format(PyExc_ValueError, "rows of %s cannot be summed", dtype);
    WITHOUT_GIL(rows_sum(&sum));
    Py_RETURN_NONE;
}

PyMethodDef sum_functions[] = {METHOD(rows_sum), {NULL, NULL, 0, NULL}};
