/* Reads what a call needs from its tensors. This uses only their Python attributes, so the core
 * needs no header of torch's, but it spares a short call the interpreter's time. */
#include "binding.h"

#define NAMES(X) \
    X(dtype) X(numel) X(layout) X(device) X(is_contiguous) X(is_neg) X(is_conj) X(data_ptr) X(nbytes)
#define DECLARE(name) static PyObject *name##_name;
#define INTERN(name) (name##_name = PyUnicode_InternFromString(#name)) &&
NAMES(DECLARE)

int tensors_init(void) { return NAMES(INTERN) true ? 0 : -1; }

static PyObject *call_method(PyObject *tensor, PyObject *name) {
    return PyObject_CallMethodObjArgs(tensor, name, NULL);
}

/* Whether `value`, a new reference or NULL, equals `wanted`. */
static bool equals(PyObject *value, PyObject *wanted) {
    bool same = value == wanted;
    if (value && !same && !PyBool_Check(value))
        same = PyObject_RichCompareBool(value, wanted, Py_EQ) > 0;
    Py_XDECREF(value);
    return same;
}

/* The address of a plain tensor, or NULL for any other. is_plain in Python says what plain is. */
static PyObject *plain_address(PyObject *tensor, PyObject *layout, PyObject *device) {
    if (!(equals(PyObject_GetAttr(tensor, layout_name), layout) &&
          equals(PyObject_GetAttr(tensor, device_name), device) &&
          equals(call_method(tensor, is_contiguous_name), Py_True) &&
          equals(call_method(tensor, is_neg_name), Py_False) &&
          equals(call_method(tensor, is_conj_name), Py_False)))
        return NULL;
    PyObject *address = call_method(tensor, data_ptr_name);
    if (address && !PyLong_AsVoidPtr(address)) Py_CLEAR(address);
    return address;
}

/* Whether the range of memory that spans the inputs overlaps any output, or that is unknown. */
static bool may_overlap(PyObject *tensors, PyObject *addresses, Py_ssize_t inputs) {
    size_t low = SIZE_MAX, high = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(tensors); i++) {
        PyObject *nbytes = PyObject_GetAttr(PyList_GetItem(tensors, i), nbytes_name);
        if (!nbytes) return true;
        size_t start = PyLong_AsSize_t(PyList_GetItem(addresses, i));
        size_t end = start + PyLong_AsSize_t(nbytes);
        Py_DECREF(nbytes);
        if (i >= inputs && start < high && low < end) return true;
        if (i < inputs && start < low) low = start;
        if (i < inputs && end > high) high = end;
    }
    return PyErr_Occurred();
}

static PyObject *plain_addresses(PyObject *tensors, Py_ssize_t inputs, PyObject *layout,
                                 PyObject *device) {
    PyObject *addresses = PyList_New(PyList_Size(tensors));
    for (Py_ssize_t i = 0; addresses && i < PyList_Size(tensors); i++) {
        PyObject *address = plain_address(PyList_GetItem(tensors, i), layout, device);
        if (!address || PyList_SetItem(addresses, i, address)) Py_CLEAR(addresses);
    }
    if (addresses && inputs && may_overlap(tensors, addresses, inputs)) Py_CLEAR(addresses);
    return addresses;
}

FUNCTION(inspect) {
    PyObject *request, *tensors, *layout, *device;
    Py_ssize_t inputs;
    int by_size;
    PARSE("OO!npOO", &request, &PyList_Type, &tensors, &inputs, &by_size, &layout, &device);
    Py_ssize_t count = PyList_Size(tensors), fields = 1 + by_size;
    PyObject *key = PyTuple_New(2 + fields * count);
    if (!key) return NULL;
    PyTuple_SetItem(key, 0, Py_NewRef(request));
    PyTuple_SetItem(key, 1, Py_NewRef(PyTuple_GetItem(args, 2)));
    for (Py_ssize_t i = 0; i < fields * count; i++) {
        PyObject *tensor = PyList_GetItem(tensors, i / fields);
        PyObject *value =
            i % fields ? call_method(tensor, numel_name) : PyObject_GetAttr(tensor, dtype_name);
        if (!value || PyTuple_SetItem(key, 2 + i, value)) {
            Py_DECREF(key);
            return NULL;
        }
    }
    PyObject *addresses = plain_addresses(tensors, inputs, layout, device);
    /* Python looks at such a tensor again, and has better words for what is wrong with it. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    PyObject *result = PyErr_Occurred() ? NULL : PyTuple_Pack(2, key, addresses ? addresses : Py_None);
    Py_DECREF(key);
    Py_XDECREF(addresses);
    return result;
}

/* Writes the elements in each of a tensor's blocks. Returns false if the splits do not fit it. */
static bool split_rows(PyObject *shape, PyObject *splits, Py_ssize_t ranks, int64_t *counts) {
    Py_ssize_t dimensions = PyTuple_Size(shape);
    int64_t rows = dimensions > 0 ? PyLong_AsLongLong(PyTuple_GetItem(shape, 0)) : 1, row = 1;
    for (Py_ssize_t i = 1; i < dimensions; i++) row *= PyLong_AsLongLong(PyTuple_GetItem(shape, i));
    Py_ssize_t given = splits == Py_None ? 0 : PySequence_Size(splits);
    if (PyErr_Occurred() || (given && given != ranks)) return false;
    int64_t left = rows;
    for (Py_ssize_t rank = 0; rank < ranks; rank++) {
        PyObject *item = given ? PySequence_GetItem(splits, rank) : NULL;
        int64_t split = item ? PyLong_AsLongLong(item) : rows / ranks;
        Py_XDECREF(item);
        if (PyErr_Occurred() || split < 0 || split > left) return false;
        counts[rank] = split * row;
        left -= split;
    }
    return !left;
}

FUNCTION(split_counts) {
    PyObject *input, *sends, *output, *receives;
    Py_ssize_t ranks;
    PARSE("O!OO!On", &PyTuple_Type, &input, &sends, &PyTuple_Type, &output, &receives, &ranks);
    int64_t counts[2 * ranks];
    if (!split_rows(input, sends, ranks, counts) ||
        !split_rows(output, receives, ranks, counts + ranks)) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *result = PyTuple_New(2 * ranks);
    for (Py_ssize_t i = 0; result && i < 2 * ranks; i++)
        if (PyTuple_SetItem(result, i, PyLong_FromLongLong(counts[i]))) Py_CLEAR(result);
    return result;
}

Task *task_new(const Program *program, uint32_t number, PyObject *addresses, PyObject *counts) {
    size_t places = program->tensor_count;
    Task *task = malloc(sizeof *task + places * (sizeof(char *) + sizeof(int64_t)));
    if (!task) return (Task *)PyErr_NoMemory();
    int64_t *own_counts = counts == Py_None ? NULL : (int64_t *)(task->tensors + places);
    *task = (Task){.program = program, .number = number, .counts = own_counts};
    /* An open program has a place for each block. With two addresses, those lie end to end. */
    bool is_joined = own_counts && PyList_Size(addresses) == 2;
    for (size_t i = 0; i < places && !PyErr_Occurred(); i++) {
        PyObject *count = own_counts ? PyTuple_GetItem(counts, (Py_ssize_t)i) : NULL;
        if (count) own_counts[i] = PyLong_AsLongLong(count);
        if (PyErr_Occurred()) break;
        if (is_joined && i % (places / 2)) {
            size_t bytes = (size_t)own_counts[i - 1] * program->arithmetic.itemsize;
            task->tensors[i] = (char *)((uintptr_t)task->tensors[i - 1] + bytes);
            continue;
        }
        PyObject *address = PyList_GetItem(addresses, is_joined ? !!i : (Py_ssize_t)i);
        if (address) task->tensors[i] = PyLong_AsVoidPtr(address);
    }
    if (!PyErr_Occurred()) return task;
    free(task);
    return NULL;
}

PyMethodDef tensor_functions[] = {METHOD(inspect), METHOD(split_counts), {NULL, NULL, 0, NULL}};
