/* The native engine's kernels, on plain CPU arrays. ../_kernels.pyi describes their arguments.
 *
 * Nothing here trusts a length, a mask or an index: each is read once, and checked against the array that it leads
 * into, with 64-bit offsets. No kernel reads padding.
 */
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>

#include "platform.h"
#include "memory.h"
#include "arrays.h"
#include "threads.h"
#include "rows.h"
#include "plan.h"
#include "moves.h"
#include "picks.h"
#include "floats.h"
#include "arithmetic.h"
#include "extrema.h"
#include "order.h"
#include "scan.h"

#define KERNEL(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    KERNEL(plan),   KERNEL(column),          KERNEL(positions), KERNEL(has_totals), KERNEL(pack), KERNEL(pad),
    KERNEL(keep),   KERNEL(copy),            KERNEL(join),      KERNEL(take),       KERNEL(add),  KERNEL(pointwise),
    KERNEL(reduce), KERNEL(reduce_gradient), KERNEL(softmax),   KERNEL(cut),        KERNEL(chain), KERNEL(readable),
    KERNEL(order),  KERNEL(scan),            KERNEL(average),   KERNEL(slide),      KERNEL(extrema),   KERNEL(derive),
    KERNEL(zeros),  KERNEL(pointwise_if_faster),
    {"largest", largest, METH_O, NULL}, {"has_mask", has_mask, METH_O, NULL}, {"extremes", extremes, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__kernels(void) {
    watch_for_forks(), measure_the_cache();
    table_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    is_neg_name = PyUnicode_InternFromString("is_neg"), is_conj_name = PyUnicode_InternFromString("is_conj");
    is_cpu_name = PyUnicode_InternFromString("is_cpu");
    PyObject *module = table_name && is_cpu_name && is_neg_name && is_conj_name ? PyModule_Create(&definition) : NULL;
#ifdef Py_GIL_DISABLED /* calls share only plans, which never change, and atomics */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
