/* Reads arrays from Python, and makes new ones, without linking against NumPy or a framework.
 *
 * An array offers either Python's buffer protocol or DLPack's C exchange table. The table is how a torch tensor gets
 * here and back in a fraction of the time that a detour through NumPy takes.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#undef MIN /* some systems have their own */
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define MAX_AXES 20

/* The layouts that version 1 of the DLPack standard fixes. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t offset;
} DLTensor;

typedef struct DLOwned {
    uint32_t major, minor;
    void *context;
    void (*release)(struct DLOwned *);
    uint64_t flags;
    DLTensor tensor;
} DLOwned;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned;
    int (*import)(DLOwned *, void **);
    int (*export_borrowed)(void *, DLTensor *);
} DLTable;

enum { DL_CPU = 1, DL_SIGNED = 0, DL_UNSIGNED = 1, DL_COMPLEX = 5 };

typedef struct {
    int ndim;
    int64_t size[MAX_AXES];
} Shape;

typedef struct {
    PyObject *object;
    const DLTable *table; /* NULL for a buffer */
    DLTensor lent;
    char *data;
    int is_integer, is_unsigned; /* of a buffer, these are known only if its format was asked for */
    int64_t itemsize, stride[MAX_AXES];
    Shape shape;
} Array;

/* What one call holds until `finish`. `engine` makes the results for buffers, and says how many threads to use. */
typedef struct {
    PyObject *engine, *result;
    Py_buffer held[MAX_AXES + 2];
    void *scratch[4];
    int holds, scratches;
} Call;

static PyObject *table_name, *is_cpu_name, *is_neg_name, *is_conj_name;

static int require(int condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static int64_t volume(const Shape *shape, int first, int end) {
    int64_t count = 1;
    for (int i = first; i < end; i++) count = product(count, shape->size[i]);
    return count;
}

/* Appends the axes [first, end) of one shape to another. */
static int append(Shape *to, const Shape *from, int first, int end) {
    if (!require(first <= end && end <= from->ndim && to->ndim + end - first <= MAX_AXES, "the ranks do not fit"))
        return 0;
    for (int i = first; i < end; i++) to->size[to->ndim++] = from->size[i];
    return 1;
}

static int append_size(Shape *to, int64_t size) {
    if (!require(size >= 0 && to->ndim < MAX_AXES, "a size is negative, or there are too many")) return 0;
    to->size[to->ndim++] = size;
    return 1;
}

static int begin(Call *call, PyObject *const *args, Py_ssize_t given, Py_ssize_t wanted) {
    call->engine = given ? args[0] : NULL, call->result = NULL, call->holds = call->scratches = 0;
    if (given != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, given);
    return given == wanted;
}

static void release(Call *call, int kept) {
    while (call->holds > kept) PyBuffer_Release(&call->held[--call->holds]);
}

/* The call's result, or NULL after an error. */
static PyObject *finish(Call *call) {
    release(call, 0);
    while (call->scratches) free(call->scratch[--call->scratches]);
    if (PyErr_Occurred()) Py_CLEAR(call->result);
    return call->result;
}

static void *scratch(Call *call, int64_t bytes) {
    void *memory = bytes < 0 ? NULL : calloc(1, bytes + 1);
    if (!memory) return PyErr_NoMemory();
    return call->scratch[call->scratches++] = memory;
}

static int integer(PyObject *object, int64_t *value) {
    *value = PyLong_AsLongLong(object);
    return *value != -1 || !PyErr_Occurred();
}

/* The length of a tuple or a list, whichever `type` is; or -1 and a TypeError. */
static Py_ssize_t length_of(PyObject *object, PyTypeObject *type) {
    if (PyObject_TypeCheck(object, type)) return Py_SIZE(object);
    PyErr_Format(PyExc_TypeError, "expected %R, got %R", type, Py_TYPE(object));
    return -1;
}

/* ---- Reading ---- */

static int read_shape(Shape *shape, PyObject *list) {
    int64_t size;
    Py_ssize_t ndim = length_of(list, &PyList_Type);
    shape->ndim = 0;
    for (Py_ssize_t i = 0; i < ndim; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!item || !integer(item, &size) || !append_size(shape, size)) return 0;
    }
    return ndim >= 0;
}

static int borrow(Array *a) {
    PyObject *capsule = PyObject_GetAttr((PyObject *)Py_TYPE(a->object), table_name);
    if (!capsule) return PyErr_Format(PyExc_TypeError, "expected an array, got %R", Py_TYPE(a->object)), 0;
    a->table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"); /* it lives as long as the process */
    Py_DECREF(capsule);
    int known = a->table && a->table->major == 1 && a->table->export_borrowed && a->table->import;
    if (!require(known, "this version of DLPack is not known")) return 0;
    DLTensor *t = &a->lent;
    int plain = a->table->export_borrowed(a->object, t) == 0 && t->device_type == DL_CPU && t->lanes == 1;
    plain = plain && 0 <= t->ndim && t->ndim <= MAX_AXES && t->bits && t->bits % 8 == 0;
    if (!require(plain, "not a plain array on the CPU")) return 0;
    int64_t bytes = a->itemsize = t->bits / 8;
    a->shape.ndim = t->ndim;
    a->is_unsigned = t->code == DL_UNSIGNED, a->is_integer = a->is_unsigned || t->code == DL_SIGNED;
    for (int i = t->ndim - 1; i >= 0; i--) {
        a->shape.size[i] = t->shape[i];
        /* The stride of an axis with one position, or of an array with none, may be any number: so it may wrap. */
        a->stride[i] = t->strides ? (int64_t)((uint64_t)t->strides[i] * a->itemsize) : bytes;
        bytes = product(bytes, t->shape[i]);
    }
    a->data = t->data ? (char *)t->data + t->offset : (char *)a;
    return require(bytes == 0 || (bytes > 0 && t->data), "the array has no memory");
}

/* Notes whether a buffer's format is that of an integer in this processor's byte order. */
static void read_format(Array *a, const char *format) {
    if (!format) format = "B";
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
    a->is_integer = *format && strchr("bhilqnBHILQN", *format);
    a->is_unsigned = a->is_integer && *format <= 'Z';
}

static int hold(Call *call, Array *a, int flags) {
    Py_buffer *view = &call->held[call->holds];
    if (PyObject_GetBuffer(a->object, view, flags) < 0) return 0;
    call->holds++;
    if (!require(view->ndim <= MAX_AXES && (view->strides || !view->ndim), "the array has no strides, or too many"))
        return 0;
    a->table = NULL, a->data = view->buf, a->itemsize = view->itemsize, a->shape.ndim = view->ndim;
    if (flags & PyBUF_FORMAT) read_format(a, view->format);
    for (int i = 0; i < view->ndim; i++) a->shape.size[i] = view->shape[i], a->stride[i] = view->strides[i];
    return 1;
}

/* Reorders the axes. `axes` is None, or names an axis of the array for each new one, with -1 for one of size 1. */
static int arrange(Array *a, PyObject *axes) {
    if (axes == Py_None) return 1;
    Py_ssize_t count = length_of(axes, &PyTuple_Type);
    if (!require(0 <= count && count <= MAX_AXES, "there are too many axes")) return 0;
    Shape shape = a->shape;
    int64_t stride[MAX_AXES], axis, unused = (1 << shape.ndim) - 1;
    memcpy(stride, a->stride, shape.ndim * sizeof *stride);
    for (int i = 0; i < count; i++) {
        if (!integer(PyTuple_GetItem(axes, i), &axis)) return 0;
        if (!require(axis == -1 || (0 <= axis && axis < shape.ndim && unused >> axis & 1), "no such axis")) return 0;
        a->shape.size[i] = axis < 0 ? 1 : shape.size[axis], a->stride[i] = axis < 0 ? 0 : stride[axis];
        unused &= axis < 0 ? -1 : ~(1 << axis);
    }
    a->shape.ndim = count;
    return require(!unused, "an axis is left out");
}

static int read_with(Call *call, Array *a, PyObject *object, PyObject *axes, int flags) {
    a->object = object;
    return (PyObject_CheckBuffer(object) ? hold(call, a, flags) : borrow(a)) && arrange(a, axes);
}

static int read_array(Call *call, Array *a, PyObject *object, PyObject *axes) {
    return read_with(call, a, object, axes, PyBUF_STRIDES);
}

/* Broadcasts the array's first axes to a shape. */
static int expand(Array *a, const Shape *shape) {
    if (!require(a->shape.ndim >= shape->ndim, "an array has too few axes")) return 0;
    for (int i = 0; i < shape->ndim; i++) {
        if (a->shape.size[i] == shape->size[i]) continue;
        if (!require(a->shape.size[i] == 1, "the shapes do not fit together")) return 0;
        a->shape.size[i] = shape->size[i], a->stride[i] = 0;
    }
    return 1;
}

static int expand_wholly(Array *a, const Shape *shape) {
    return require(a->shape.ndim == shape->ndim, "an array has too many or too few axes") && expand(a, shape);
}

/* One value at every position of a shape. */
static void constant(Array *a, void *item, int64_t itemsize, const Shape *shape) {
    a->data = item, a->itemsize = itemsize, a->is_unsigned = 0, a->shape = *shape;
    memset(a->stride, 0, sizeof a->stride);
}

static int read_integer_array(Call *call, Array *a, PyObject *object, PyObject *axes) {
    if (!read_with(call, a, object, axes, PyBUF_STRIDES | PyBUF_FORMAT)) return 0;
    int64_t size = a->itemsize;
    return require(a->is_integer && (size == 1 || size == 2 || size == 4 || size == 8), "expected integers");
}

/* An array of integers, or a Python int, at every position of a shape. */
static int read_integers(Call *call, Array *a, PyObject *object, PyObject *axes, const Shape *shape) {
    if (PyLong_CheckExact(object)) return constant(a, &a->lent.offset, 8, shape), integer(object, (int64_t *)a->data);
    return read_integer_array(call, a, object, axes) && expand_wholly(a, shape);
}

/* Those too large for int64 saturate, so they stay out of range as an index or a length. */
INLINE int64_t load_integer(const char *at, int64_t itemsize, int is_unsigned) {
    int16_t half;
    int32_t word;
    int64_t wide;
    if (itemsize == 8) return memcpy(&wide, at, 8), is_unsigned && wide < 0 ? INT64_MAX : wide;
    if (itemsize == 4) return memcpy(&word, at, 4), is_unsigned ? (int64_t)(uint32_t)word : word;
    if (itemsize == 2) return memcpy(&half, at, 2), is_unsigned ? (int64_t)(uint16_t)half : half;
    return is_unsigned ? (int64_t) * (const uint8_t *)at : *(const int8_t *)at;
}

static int is(PyObject *expected, PyObject *answer) {
    Py_XDECREF(answer);
    return answer == expected;
}

static int denies(PyObject *object, PyObject *method) {
    return is(Py_False, PyObject_CallMethodObjArgs(object, method, NULL));
}

/* Whether each of the arrays is a buffer, or of one of the types and plain memory that reads as it lies. */
static PyObject *readable(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 2 || !PyTuple_Check(args[1])) return PyErr_Format(PyExc_TypeError, "expected arrays and types");
    Py_ssize_t count = PySequence_Size(args[0]);
    int plain = count >= 0;
    for (Py_ssize_t i = 0; plain && i < count; i++) {
        Array a;
        if (!(a.object = PySequence_GetItem(args[0], i))) return NULL;
        if (!PyObject_CheckBuffer(a.object)) {
            plain = 0;
            for (Py_ssize_t k = 0; k < PyTuple_Size(args[1]); k++)
                plain |= PyTuple_GetItem(args[1], k) == (PyObject *)Py_TYPE(a.object);
            /* torch negates and conjugates lazily, by a flag that DLPack does not pass on. No op of its
             * public API leaves that on integers. */
            plain = plain && is(Py_True, PyObject_GetAttr(a.object, is_cpu_name)) && borrow(&a) &&
                    (a.is_integer || denies(a.object, is_neg_name)) &&
                    (a.lent.code != DL_COMPLEX || denies(a.object, is_conj_name));
            PyErr_Clear();
        }
        Py_DECREF(a.object);
    }
    return count < 0 ? NULL : PyBool_FromLong(plain);
}

/* ---- Making ---- */

typedef struct {
    DLOwned owned;
    int64_t shape[MAX_AXES], strides[MAX_AXES];
    Memory memory;
} Block;

static void release_block(DLOwned *block) { deallocate(((Block *)block)->memory), free(block); }

static int export_block(Call *call, Array *a, const Array *like, int64_t bytes, int *zeroed) {
    Block *block = bytes < INT64_MAX / 2 ? malloc(sizeof(Block)) : NULL;
    if (block) block->memory = allocate(bytes, zeroed);
    if (!block || !block->memory.start) return free(block), PyErr_NoMemory(), 0;
    block->owned = (DLOwned){.major = 1, .release = release_block, .tensor = like->lent};
    DLTensor *t = &block->owned.tensor;
    t->data = a->data = block->memory.start + -(uintptr_t)block->memory.start % CACHE_LINE;
    t->ndim = a->shape.ndim, t->offset = 0, t->shape = block->shape, t->strides = block->strides;
    for (int i = 0; i < t->ndim; i++) t->shape[i] = a->shape.size[i], t->strides[i] = a->stride[i] / a->itemsize;
    return require(like->table->import(&block->owned, (void **)&call->result) == 0, "the result was not taken");
}

static int ask_for_buffer(Call *call, Array *a, const Array *like, int64_t bytes, int *zeroed) {
    *zeroed = *zeroed && bytes > MAPPED_BYTES;
    PyObject *shape = PyTuple_New(a->shape.ndim);
    for (int i = 0; shape && i < a->shape.ndim; i++) {
        PyObject *size = PyLong_FromLongLong(a->shape.size[i]);
        if (size) PyTuple_SetItem(shape, i, size);
        else Py_CLEAR(shape);
    }
    if (shape) call->result = PyObject_CallMethod(call->engine, "empty", "NOi", shape, like->object, *zeroed);
    Py_buffer *view = &call->held[call->holds];
    if (!call->result || PyObject_GetBuffer(call->result, view, PyBUF_CONTIG) < 0) return 0;
    call->holds++, a->data = view->buf;
    return require(view->len == bytes, "the result has another size");
}

/* Makes the call's result: contiguous, and of the same framework and dtype as `like`.
 * A caller that writes it by a Writer passes that, with `zeroed` set if it has zeros to write. */
static int make_result(Call *call, Array *a, const Array *like, const Shape *shape, Writer *writer) {
    int64_t bytes = product(volume(shape, 0, shape->ndim), like->itemsize), stride = like->itemsize;
    a->shape = *shape, a->itemsize = like->itemsize;
    for (int i = shape->ndim - 1; i >= 0; i--) a->stride[i] = stride, stride = product(stride, MAX(1, shape->size[i]));
    if (!require(bytes >= 0 && stride >= 0, "the result is too large")) return 0;
    int zeroed = writer && writer->zeroed;
    if (!(like->table ? export_block : ask_for_buffer)(call, a, like, bytes, &zeroed)) return 0;
    if (writer) *writer = writer_for(bytes, zeroed);
    return 1;
}
