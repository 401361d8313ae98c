/* The pattern of a call: all that a recipe may depend on, as a key. recipes.py explains the idea.
 *
 * Dims and arrays are numbered by their first appearance. The key holds how they are shared, and for a Dim its name,
 * its kind and the pattern of its sizes; for a Tensor its Dims, dtype and backend. It holds no array and no extent.
 */
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

#define MAX_THINGS 250 /* a template names each by one byte */
#define MAX_KEY 1000
#define MAX_DEPTH 40

enum { NAME, STATIC, CAPPED, EXTENT, SIZE, HOLDER, ORIGIN, RAW, DIMS, BACKEND, DTYPE, SPARSE, FEATURE, SLOTS };
static const char *const slot_names[SLOTS] = {
    "_name", "_static", "_capped", "_extent", "_size", "_backend", "_origin", /* of a Dim */
    "_raw", "_dims", "_backend", "_dtype", "_sparse", "_feature",             /* of a Tensor */
};

static PyObject *dim_type, *tensor_type, *backend_type, *numbers[MAX_KEY];
static Py_ssize_t offsets[SLOTS];

/* All references are borrowed: the arguments own them, and no Python code runs until the key is made. */
typedef struct {
    PyObject *key[MAX_KEY], *things[MAX_THINGS];
    int length, count;
    PyObject *copies; /* NULL, or a list: see `steady` */
} Pattern;

/* Without the GIL, another thread could change a list or a dict and free what was borrowed from it. So a copy is read,
 * which lives until `let_go`. */
static PyObject *steady(Pattern *p, PyObject *value) {
#ifdef Py_GIL_DISABLED
    if (!value || !(PyList_CheckExact(value) || PyDict_CheckExact(value))) return value;
    if (!p->copies && !(p->copies = PyList_New(0))) return NULL;
    value = PyList_CheckExact(value) ? PyList_AsTuple(value) : PyDict_Copy(value);
    int kept = value && PyList_Append(p->copies, value) == 0;
    Py_XDECREF(value);
    if (!kept) return NULL;
#endif
    return value;
}

/* NULL if it is not set, and then the call has no pattern. */
static PyObject *slot(PyObject *object, int which) { return *(PyObject **)((char *)object + offsets[which]); }

static int put(Pattern *p, PyObject *item) { return item && p->length < MAX_KEY && (p->key[p->length++] = item); }
static int put_number(Pattern *p, Py_ssize_t number) { return number < MAX_KEY && put(p, numbers[number]); }

/* Puts the thing's number. Returns 0 on failure, 1 for a known thing and 2 for a new one. */
static int put_thing(Pattern *p, PyObject *thing) {
    for (int i = 0; i < p->count; i++)
        if (p->things[i] == thing) return put_number(p, i);
    if (!thing || p->count == MAX_THINGS) return 0;
    p->things[p->count] = thing;
    return 2 * put_number(p, p->count++);
}

/* The number of the first Dim with the name and the size of this static one, which is the last thing; or -1. */
static int first_equal(Pattern *p, PyObject *dim) {
    PyObject *name = slot(dim, NAME), *extent = slot(dim, EXTENT);
    if (!extent || !PyLong_CheckExact(extent)) return -1;
    for (int i = 0;; i++) {
        PyObject *other = p->things[i];
        if ((PyObject *)Py_TYPE(other) != dim_type || slot(other, STATIC) != Py_True) continue;
        if (other == dim || (slot(other, NAME) != Py_None && PyUnicode_Compare(slot(other, NAME), name) == 0 &&
                             PyLong_AsLongLong(slot(other, EXTENT)) == PyLong_AsLongLong(extent)))
            return i;
    }
}

static int walk(Pattern *p, PyObject *value, int depth);

static int walk_dim(Pattern *p, PyObject *dim, int depth) {
    int known = put_thing(p, dim);
    if (known != 2) return known;
    PyObject *name = slot(dim, NAME), *is_static = slot(dim, STATIC);
    if (!name || (name != Py_None && !PyUnicode_CheckExact(name))) return 0;
    if (!put(p, name) || !put(p, is_static) || !put(p, slot(dim, CAPPED)) || !put(p, slot(dim, HOLDER))) return 0;
    if (is_static != Py_True) return walk(p, slot(dim, SIZE), depth);
    int equal = name == Py_None ? 0 : first_equal(p, dim);
    return equal >= 0 && put_number(p, equal) && put(p, slot(dim, ORIGIN));
}

static int walk_tensor(Pattern *p, PyObject *x, int depth) {
    return put(p, tensor_type) && put_thing(p, slot(x, RAW)) && put(p, slot(x, BACKEND)) && put(p, slot(x, DTYPE)) &&
           walk(p, slot(x, DIMS), depth) && walk(p, slot(x, SPARSE), depth) && walk(p, slot(x, FEATURE), depth);
}

/* Returns 0 for a value that has no pattern. */
static int walk(Pattern *p, PyObject *value, int depth) {
    if (!(value = steady(p, value)) || ++depth > MAX_DEPTH) return 0;
    PyTypeObject *type = Py_TYPE(value);
    if ((PyObject *)type == dim_type) return walk_dim(p, value, depth);
    if ((PyObject *)type == tensor_type) return walk_tensor(p, value, depth);
    if (value == Py_None || type == &PyUnicode_Type) return put(p, value);
    if (type == &PyTuple_Type || type == &PyList_Type) {
        int is_list = type == &PyList_Type;
        Py_ssize_t count = Py_SIZE(value);
        if (!put(p, (PyObject *)&PyTuple_Type) || !put_number(p, count)) return 0;
        for (Py_ssize_t i = 0; i < count; i++)
            if (!walk(p, is_list ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i), depth)) return 0;
        return 1;
    }
    if (type == &PyBool_Type) return put(p, (PyObject *)type) && put(p, value); /* True alone equals the number 1 */
    if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyComplex_Type) return put(p, (PyObject *)type);
    if (type == &PyDict_Type) {
        PyObject *entry;
        if (!put(p, (PyObject *)type) || !put_number(p, PyDict_Size(value))) return 0;
        for (Py_ssize_t position = 0; PyDict_Next(value, &position, NULL, &entry);)
            if (!walk(p, entry, depth)) return 0;
        return 1;
    }
    return PyType_IsSubtype(type, (PyTypeObject *)backend_type) && put(p, value);
}

static PyObject *as_tuple(PyObject **items, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

/* Finds the pattern, and returns its hash; or NULL. With a hash, the things are owned until `let_go`. */
static PyObject *hash_of(Pattern *p, PyObject *function, PyObject *arguments) {
    p->length = p->count = 0, p->copies = NULL;
    if (!put(p, function) || !walk(p, arguments, 0)) return Py_XDECREF(p->copies), NULL;
    uint64_t hash = 0;
    for (int i = 0; i < p->length; i++) { /* all but strings are equal only to themselves */
        PyObject *item = p->key[i];
        hash += PyUnicode_CheckExact(item) ? (uint64_t)PyObject_Hash(item) : (uintptr_t)item;
        hash *= 0x9e3779b97f4a7c15;
        hash ^= hash >> 29;
    }
    PyObject *result = PyLong_FromLongLong(hash >> 4);
    for (int i = 0; result && i < p->count; i++) Py_INCREF(p->things[i]); /* making a tuple may run the collector */
    if (!result) Py_XDECREF(p->copies);
    return result;
}

static void let_go(Pattern *p) {
    for (int i = 0; i < p->count; i++) Py_DECREF(p->things[i]);
    Py_XDECREF(p->copies);
}

static int has_key(const Pattern *p, PyObject *key) {
    if (!key || PyTuple_Size(key) != p->length) return 0;
    for (int i = 0; i < p->length; i++) {
        PyObject *a = PyTuple_GetItem(key, i), *b = p->key[i];
        if (a != b && !(PyUnicode_CheckExact(a) && PyUnicode_CheckExact(b) && PyUnicode_Compare(a, b) == 0)) return 0;
    }
    return 1;
}

/* In a template, one byte is the number of a thing, and a list is a class of tuples followed by its items. */
static PyObject *instantiate(const Pattern *p, PyObject *template) {
    if (PyBytes_CheckExact(template)) {
        unsigned char number = *PyBytes_AsString(template);
        return number < p->count ? Py_NewRef(p->things[number]) : PyErr_Format(PyExc_IndexError, "no such thing");
    }
    if (!PyList_CheckExact(template)) return Py_NewRef(template);
    PyObject *cls = PyList_GetItem(template, 0);
    Py_ssize_t count = Py_SIZE(template) - 1;
    if (!cls) return NULL;
    PyTypeObject *type = (PyTypeObject *)cls;
    PyObject *items = type == &PyTuple_Type ? PyTuple_New(count) : PyType_GenericAlloc(type, count);
    for (Py_ssize_t i = 0; items && i < count; i++) {
        PyObject *item = instantiate(p, PyList_GetItem(template, i + 1));
        if (!item || PyTuple_SetItem(items, i, item) < 0) Py_CLEAR(items);
    }
    return items;
}

static PyObject *none_unless_error(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

static PyObject *recall(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Pattern p;
    if (given != 3 || !dim_type) return PyErr_Format(PyExc_TypeError, "expected a cache, a function and arguments");
    PyObject *hash = hash_of(&p, args[1], args[2]);
    if (!hash) return none_unless_error();
#ifdef Py_GIL_DISABLED /* another thread may clear the cache at any time */
    PyObject *entry;
    PyDict_GetItemRef(args[0], hash, &entry);
#else
    PyObject *entry = Py_XNewRef(PyDict_GetItemWithError(args[0], hash));
#endif
    PyObject *template = entry && has_key(&p, PyTuple_GetItem(entry, 0)) ? PyTuple_GetItem(entry, 1) : NULL;
    PyObject *result = template ? instantiate(&p, template) : none_unless_error();
    Py_XDECREF(entry), Py_DECREF(hash), let_go(&p);
    return result;
}

static PyObject *describe(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Pattern p;
    if (given != 2 || !dim_type) return PyErr_Format(PyExc_TypeError, "expected a function and arguments");
    PyObject *hash = hash_of(&p, args[0], args[1]);
    if (!hash) return none_unless_error();
    for (int i = 0; i < p.length; i++) Py_INCREF(p.key[i]);
    PyObject *result = Py_BuildValue("NNN", hash, as_tuple(p.key, p.length), as_tuple(p.things, p.count));
    for (int i = 0; i < p.length; i++) Py_DECREF(p.key[i]);
    return let_go(&p), result;
}

static PyObject *learn(PyObject *module, PyObject *args) {
    PyObject *dim, *tensor, *backend;
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyType_Type, &dim, &PyType_Type, &tensor, &PyType_Type, &backend))
        return NULL;
    for (int i = 0; i < SLOTS; i++) {
        const PyMemberDef *member = PyType_GetSlot((PyTypeObject *)(i < RAW ? dim : tensor), Py_tp_members);
        while (member && member->name && strcmp(member->name, slot_names[i])) member++;
        if (!member || !member->name) return PyErr_Format(PyExc_TypeError, "there is no slot %s", slot_names[i]);
        offsets[i] = member->offset;
    }
    for (int i = 0; i < MAX_KEY; i++)
        if (!(numbers[i] = PyLong_FromLong(i))) return NULL;
    dim_type = Py_NewRef(dim), tensor_type = Py_NewRef(tensor), backend_type = Py_NewRef(backend);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"recall", (PyCFunction)(void (*)(void))recall, METH_FASTCALL, NULL},
    {"describe", (PyCFunction)(void (*)(void))describe, METH_FASTCALL, NULL},
    {"learn", learn, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pattern", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__pattern(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
