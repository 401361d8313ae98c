/* Reads arrays from Python, and makes new ones, without linking against NumPy or a framework.
 *
 * An array offers either Python's buffer protocol or DLPack's C exchange table. The table is how a torch tensor gets
 * here and back in a fraction of the time that a detour through NumPy takes.
 */
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MAX_AXES 32
#define HUGE_PAGE (1 << 21)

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

enum { DL_CPU = 1 };

static PyObject *table_name;

static int require(int condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return !PyErr_Occurred();
}

static int64_t product(int64_t a, int64_t b) {
    int64_t result;
    return a < 0 || b < 0 || __builtin_mul_overflow(a, b, &result) ? -1 : result;
}

static const DLTable *borrow(PyObject *object, DLTensor *t) {
    PyObject *capsule = PyObject_GetAttr((PyObject *)Py_TYPE(object), table_name);
    if (!capsule) return PyErr_Format(PyExc_TypeError, "expected an array, got %R", Py_TYPE(object)), NULL;
    const DLTable *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api"); /* it lives as long as the process */
    Py_DECREF(capsule);
    if (!require(table && table->major == 1 && table->export_borrowed, "this version of DLPack is not known"))
        return NULL;
    int plain = table->export_borrowed(object, t) == 0 && t->device_type == DL_CPU && t->ndim <= MAX_AXES;
    return require(plain && t->lanes == 1 && t->bits % 8 == 0, "not a plain array on the CPU") ? table : NULL;
}

typedef struct {
    Py_buffer held[6];
    Py_ssize_t shapes[6][MAX_AXES], strides[6][MAX_AXES];
    int count;
} Buffers;

static int hold_dlpack(Buffers *buffers, PyObject *object, int strided) {
    DLTensor t;
    if (!borrow(object, &t)) return 0;
    Py_ssize_t *shape = buffers->shapes[buffers->count], *strides = buffers->strides[buffers->count];
    int64_t itemsize = t.bits / 8, bytes = itemsize, contiguous = 1;
    for (int i = t.ndim - 1; i >= 0; i--) {
        shape[i] = t.shape[i], strides[i] = t.strides ? t.strides[i] * itemsize : bytes;
        contiguous &= shape[i] == 1 || strides[i] == bytes;
        bytes = product(bytes, shape[i]);
    }
    buffers->held[buffers->count] = (Py_buffer){.buf = t.data ? (char *)t.data + t.offset : (void *)shape,
        .len = bytes, .itemsize = itemsize, .ndim = t.ndim, .shape = shape, .strides = strides};
    return require(bytes == 0 || (bytes > 0 && t.data && (strided || contiguous)), "the array is not contiguous");
}

/* The memory of an array until `finish`, or NULL for None and after an error. */
static Py_buffer *hold(Buffers *buffers, PyObject *object, int flags) {
    if (object == Py_None || PyErr_Occurred()) return NULL;
    Py_buffer *view = &buffers->held[buffers->count];
    if (PyObject_CheckBuffer(object) ? PyObject_GetBuffer(object, view, flags) < 0
                                     : !hold_dlpack(buffers, object, flags == PyBUF_STRIDES))
        return NULL;
    buffers->count++;
    return view;
}

static PyObject *finish(Buffers *buffers, int64_t result) {
    while (buffers->count) PyBuffer_Release(&buffers->held[--buffers->count]);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(result);
}

typedef struct {
    DLOwned owned;
    int64_t shape[MAX_AXES], strides[MAX_AXES];
} Block;

static void release_block(DLOwned *block) { free(block); }

static PyObject *empty(PyObject *module, PyObject *args) {
    PyObject *like, *sizes;
    Block head = {.owned = {.major = 1, .release = release_block}};
    DLTensor *t = &head.owned.tensor;
    int zeroed = 0;
    if (!PyArg_ParseTuple(args, "O!O|p", &PyTuple_Type, &sizes, &like, &zeroed)) return NULL;
    const DLTable *table = borrow(like, t);
    if (!table || !require(PyTuple_Size(sizes) <= MAX_AXES, "too many axes")) return NULL;
    int64_t count = 1, stride = 1;
    t->ndim = PyTuple_Size(sizes), t->offset = 0;
    for (int i = t->ndim - 1; i >= 0; i--) {
        head.shape[i] = PyLong_AsLongLong(PyTuple_GetItem(sizes, i)), head.strides[i] = stride;
        count = product(count, head.shape[i]), stride = product(stride, head.shape[i] ? head.shape[i] : 1);
    }
    int64_t bytes = product(count, t->bits / 8);
    if (!require(bytes >= 0 && stride >= 0, "a size is negative or too large")) return NULL;
    size_t size = sizeof(Block) + 64 + (size_t)bytes;
    Block *block = zeroed ? calloc(1, size) : malloc(size);
    if (!block) return PyErr_NoMemory();
    *block = head;
    t = &block->owned.tensor;
    t->data = (void *)(((uintptr_t)(block + 1) + 63) & ~(uintptr_t)63);
    t->shape = block->shape, t->strides = block->strides;
#ifdef MADV_HUGEPAGE /* with small pages, a large fresh result spends most of its time in page faults */
    uintptr_t first = ((uintptr_t)t->data + 4095) & ~(uintptr_t)4095;
    if (bytes >= 2 * HUGE_PAGE) madvise((void *)first, (uintptr_t)t->data + bytes - first, MADV_HUGEPAGE);
#endif
    void *result = NULL;
    return table->import(&block->owned, &result) == 0 ? result : NULL;
}
