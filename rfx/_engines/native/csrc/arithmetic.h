/* The kernels that compute with floats: reduce, softmax, their gradients, pointwise, and add.
 * This file reads their arguments. loops.h has the work, once for float and once for double. */

enum { CENTRE = -2, VARIANCE, SUM, MEAN, MAXIMUM, MINIMUM, LOGSUMEXP, SOFTMAX, LOG_SOFTMAX };
enum { PLUS, MINUS, TIMES, OVER, CLAMP, CLAMP_GRADIENT, TANH, TANH_GRADIENT };

/* Work along sequences. On padded rows a sequence is all lines of a group; on packed rows it is one line. */
typedef struct {
    const Plan *plan;
    Floats x, gradient, out; /* over the rows */
    Floats totals;           /* one row for each sequence: a reduction's result, or its gradient */
    int packed, backward;
    int64_t mode, columns, block, blocks; /* a task is a block of the columns of one sequence */
} Along;

typedef struct {
    const Plan *plan;
    Floats a, b, out;
    int64_t op, columns, parts;
    double low, high;
} Pointwise;

typedef struct {
    Picks picks;
    Floats source, out;
    int averages;
    int64_t columns, parts;
    _Atomic int starved;
} Add;

#define T float
#define F(name) name##_float
#include "loops.h"
#undef T
#undef F
#define T double
#define F(name) name##_double
#define exp_double exp
#define tanh_double tanh
#include "loops.h"

/* ---- Along sequences ---- */

static int read_rows(Call *call, Along *j, Floats *f, Array *a, PyObject *object, PyObject *axes, PyObject *dtype) {
    const Plan *p = j->plan;
    if (j->packed)
        return read_packed(call, a, &f->rows, p, object, axes) && as_floats(call, f, a, p->group_axes, 0, dtype);
    return read_padded(call, a, &f->rows, p, object, axes) && as_floats(call, f, a, p->outer, p->widthless, dtype);
}

/* Makes a result over the rows, in the axis order that `axes` arranges to this shape. */
static int make_rows(Call *call, Along *j, const Array *like, const Shape *shape, PyObject *axes, PyObject *dtype) {
    const Plan *p = j->plan;
    Array result;
    Shape own = *shape;
    if (axes != Py_None && !require(length_of(axes, &PyTuple_Type) == shape->ndim, "the ranks do not fit")) return 0;
    for (int i = 0; axes != Py_None && i < shape->ndim; i++) {
        int64_t axis;
        if (!integer(PyTuple_GetItem(axes, i), &axis)) return 0;
        if (!require(0 <= axis && axis < shape->ndim, "no such axis")) return 0;
        own.size[axis] = shape->size[i];
    }
    j->out.writer.zeroed = 1;
    if (!make_result(call, &result, like, &own, &j->out.writer) || !arrange(&result, axes)) return 0;
    if (!p->lines) memset(result.data, 0, volume(shape, 0, shape->ndim) * result.itemsize);
    Rows *r = &j->out.rows;
    int outer = j->packed ? p->group_axes : p->outer, widthless = !j->packed && p->widthless;
    return expand_wholly(&result, shape) && as_rows(r, &result, outer, widthless) &&
           require(!r->row.ndim, "the axes split a row") && as_floats(call, &j->out, &result, outer, widthless, dtype);
}

/* `args` are the engine, the mode, the plan, whether the rows are packed, and the dtype. */
static int begin_along(Call *call, Along *j, PyObject *const *args, Py_ssize_t given, Py_ssize_t wanted, int low,
                       int high) {
    if (!begin(call, args, given, wanted) || !integer(args[1], &j->mode) || !read_plan(&j->plan, args[2])) return 0;
    j->packed = args[3] == Py_True, j->backward = 0;
    return require(low <= j->mode && j->mode <= high, "no such mode") &&
           require(j->packed || !j->plan->mask, "padded rows have holes");
}

static void run_along(Call *call, Along *j, const Floats *rows) {
    int64_t sequences = j->packed ? j->plan->lines : j->plan->groups;
    int64_t bytes = rows->rows.lines * rows->rows.width * rows->rows.bytes, threads = threads_for(call, bytes);
    j->columns = rows->rows.bytes / rows->itemsize;
    if (!j->columns || !sequences) return;
    j->blocks = (j->columns + TILE - 1) / TILE;
    if (j->columns > FOLDED) /* few sequences are shared by their columns, which changes no sum's order */
        j->blocks = MAX(j->blocks, MIN(j->columns / 64, useful_threads(threads, bytes) / sequences));
    j->block = MIN(TILE, ((j->columns + j->blocks - 1) / j->blocks + 15) / 16 * 16);
    j->blocks = (j->columns + j->block - 1) / j->block;
    run(rows->dtype == FLOAT64 ? along_double : along_float, j, sequences * j->blocks, threads, bytes);
}

static int leading(const Along *j) { return j->packed ? j->plan->group_axes + 1 : j->plan->shape.ndim; }

static Shape sequences_of(const Along *j) {
    Shape shape = j->plan->shape;
    shape.ndim = j->packed ? j->plan->outer : j->plan->group_axes;
    return shape;
}

static PyObject *reduce(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Along j;
    Array x, result;
    if (!begin_along(&call, &j, args, given, 7, CENTRE, LOGSUMEXP)) return NULL;
    Shape shape = sequences_of(&j);
    int outer = shape.ndim;
    j.totals.writer = (Writer){0};
    if (read_rows(&call, &j, &j.x, &x, args[5], args[6], args[4]) &&
        append(&shape, &x.shape, leading(&j), x.shape.ndim) && make_result(&call, &result, &x, &shape, NULL) &&
        as_floats(&call, &j.totals, &result, outer, 1, args[4]))
        run_along(&call, &j, &j.x);
    return finish(&call);
}

static PyObject *reduce_gradient(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Along j;
    Array x, gradient;
    int64_t extent;
    if (!begin_along(&call, &j, args, given, 9, VARIANCE, LOGSUMEXP) || !integer(args[8], &extent)) return NULL;
    Shape sequences = sequences_of(&j), shape = j.plan->shape;
    j.backward = 1, shape.ndim = j.packed ? j.plan->group_axes : shape.ndim;
    if (!read_array(&call, &gradient, args[7], Py_None) || !expand(&gradient, &sequences) ||
        !as_floats(&call, &j.totals, &gradient, sequences.ndim, 1, args[4]) ||
        (j.packed && !(require(j.plan->largest <= extent, "too few packed rows") && append_size(&shape, extent))) ||
        !append(&shape, &gradient.shape, sequences.ndim, gradient.shape.ndim))
        return finish(&call);
    int needs_x = j.mode != SUM && j.mode != MEAN;
    if (needs_x && !(read_rows(&call, &j, &j.x, &x, args[5], args[6], args[4]) &&
                     require(j.x.rows.bytes == j.totals.rows.bytes, "the shapes do not fit together")))
        return finish(&call);
    if (make_rows(&call, &j, &gradient, &shape, args[6], args[4])) run_along(&call, &j, &j.out);
    return finish(&call);
}

/* With a gradient, x is the result of the softmax. */
static PyObject *softmax(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Along j;
    Array x, gradient;
    if (!begin_along(&call, &j, args, given, 8, SOFTMAX, LOG_SOFTMAX)) return NULL;
    j.backward = args[7] != Py_None;
    if (!read_rows(&call, &j, &j.x, &x, args[5], args[6], args[4])) return finish(&call);
    if (j.backward && !(read_rows(&call, &j, &j.gradient, &gradient, args[7], args[6], args[4]) &&
                        require(j.gradient.rows.bytes == j.x.rows.bytes, "the shapes do not fit together")))
        return finish(&call);
    if (make_rows(&call, &j, &x, &x.shape, args[6], args[4])) run_along(&call, &j, &j.out);
    return finish(&call);
}

/* ---- Pointwise ---- */

VECTORIZED_WIDELY static void tangents_float(void *job, int64_t first, int64_t end) {
    pointwise_as_float(TANH, job, first, end);
}

/* Writes a number as one item of the dtype, and returns what that holds. */
static double rounded(void *item, double value, int dtype) {
    float single = value;
    uint16_t half = narrow(single, dtype);
    if (dtype == FLOAT64) return memcpy(item, &value, 8), value;
    if (dtype == FLOAT32) return memcpy(item, &single, 4), single;
    return memcpy(item, &half, 2), widen(half, dtype);
}

/* Gives the array axes of size 1 in front, up to the rank of the shape, and the shape the array's larger sizes. */
static void broadcast(Array *a, Shape *shape) {
    int missing = shape->ndim - a->shape.ndim;
    for (int i = shape->ndim - 1; i >= 0; i--) {
        a->shape.size[i] = i < missing ? 1 : a->shape.size[i - missing];
        a->stride[i] = i < missing ? 0 : a->stride[i - missing];
        if (shape->size[i] == 1) shape->size[i] = a->shape.size[i];
    }
    a->shape.ndim = shape->ndim;
}

static int has_much_padding(const Plan *p) {
    int64_t valid = 0;
    for (int64_t group = 0; group < p->groups; group++) valid += p->totals[group];
    return valid <= p->lines * p->width / 4 * 3;
}

/* Whether the loops can take an operand as fast as a framework's do, which follow any order in memory. */
static int lies_well(const Array *a, const Plan *p) {
    Rows r;
    if (!as_rows(&r, a, p->outer, p->widthless) || a->itemsize < 4 || r.width * r.bytes < 4 * CACHE_LINE) return 0;
    if (r.row.ndim) return r.row.ndim == 1 && r.chunk == a->itemsize && !r.row.stride[0]; /* one value fills a row */
    return r.bytes >= CACHE_LINE || r.step == r.bytes || (!r.step && r.bytes == a->itemsize);
}

static PyObject *pointwise_or_none(int optional, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Pointwise j;
    Array operands[2], result, *like = NULL;
    double items[3];
    int dtype;
    if (!begin(&call, args, given, 8) || !integer(args[1], &j.op) || !read_plan(&j.plan, args[2])) return NULL;
    const Plan *p = j.plan;
    Shape shape = p->shape;
    for (int i = 0; i < 2; i++) {
        if (PyFloat_CheckExact(args[4 + i])) continue;
        if (!read_array(&call, like = &operands[i], args[4 + i], Py_None)) return finish(&call);
        while (shape.ndim < like->shape.ndim) append_size(&shape, 1);
    }
    if (!require(like && PLUS <= j.op && j.op <= TANH_GRADIENT, "no array, or no such op") ||
        !read_dtype(&dtype, args[3], like->itemsize))
        return finish(&call);
    for (int i = 0; i < 2; i++) {
        if (PyFloat_CheckExact(args[4 + i])) {
            rounded(&items[i], PyFloat_AsDouble(args[4 + i]), dtype);
            constant(&operands[i], &items[i], like->itemsize, &(Shape){0});
        }
        broadcast(&operands[i], &shape);
    }
    j.low = rounded(&items[2], PyFloat_AsDouble(args[6]), dtype);
    if (PyErr_Occurred()) return finish(&call);
    j.high = rounded(&items[2], PyFloat_AsDouble(args[7]), dtype), j.out.writer.zeroed = 1;
    if (PyErr_Occurred() || !require(!memcmp(shape.size, p->shape.size, 8 * p->shape.ndim), "the shapes do not fit") ||
        !expand(&operands[0], &shape) || !expand(&operands[1], &shape))
        return finish(&call);
    if (optional && !(has_much_padding(p) && lies_well(&operands[0], p) && lies_well(&operands[1], p)))
        return call.result = Py_NewRef(Py_None), finish(&call);
    /* The loops are fastest if what is broadcast along a row comes second. */
    int swaps = (j.op == PLUS || j.op == TIMES) && shape.ndim && !operands[0].stride[shape.ndim - 1];
    if (as_floats(&call, &j.a, &operands[swaps], p->outer, p->widthless, args[3]) &&
        as_floats(&call, &j.b, &operands[!swaps], p->outer, p->widthless, args[3]) &&
        make_result(&call, &result, like, &shape, &j.out.writer) &&
        as_floats(&call, &j.out, &result, p->outer, p->widthless, args[3])) {
        int64_t bytes = p->lines * p->width * j.out.rows.bytes;
        j.columns = j.out.rows.bytes / like->itemsize;
        Work work = dtype == FLOAT64 ? pointwise_double : j.op == TANH ? tangents_float : pointwise_float;
        if (bytes) run_lines(&call, work, &j, &j.parts, p->lines, p->width, bytes);
    }
    return finish(&call);
}

static PyObject *pointwise(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    return pointwise_or_none(0, args, given);
}

static PyObject *pointwise_if_faster(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    return pointwise_or_none(1, args, given);
}

/* ---- Adding by an index ---- */

/* Reads the rows that the picks send, and gives the result's shape. `args` are the rows, their axes and the dtype. */
static int read_sent(Call *call, const Picks *k, Floats *f, Array *rows, Shape *shape, PyObject *const *args) {
    const Plan *from = k->target;
    *shape = k->source->shape;
    return read_padded(call, rows, &f->rows, from, args[0], args[1]) &&
           as_floats(call, f, rows, from->outer, from->widthless, args[2]) &&
           append(shape, &rows->shape, from->shape.ndim, rows->shape.ndim);
}

static PyObject *add_or_average(int averages, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Add j;
    Array source, result;
    if (!begin(&call, args, given, 9) || !read_picks(&call, &j.picks, args + 1)) return finish(&call);
    const Plan *into = j.picks.source, *from = j.picks.target;
    Shape shape;
    j.out.writer.zeroed = 1, j.averages = averages, j.starved = 0;
    if (read_sent(&call, &j.picks, &j.source, &source, &shape, args + 6) &&
        make_result(&call, &result, &source, &shape, &j.out.writer) &&
        as_floats(&call, &j.out, &result, into->outer, into->widthless, args[8])) {
        int64_t bytes = MAX(into->lines * into->width, from->lines * from->width) * j.out.rows.bytes;
        int64_t threads = threads_for(&call, bytes), count = useful_threads(threads, bytes);
        j.columns = j.out.rows.bytes / source.itemsize;
        j.parts = into->lines ? MAX(1, MIN(into->width, count / into->lines)) : 1; /* each part reads all indices */
        Work work = j.out.dtype == FLOAT64 ? add_double : add_float;
        if (into->lines) run(work, &j, into->lines * j.parts, threads, bytes);
        if (j.starved) PyErr_NoMemory();
    }
    return finish_picks(&call, &j.picks);
}

static PyObject *add(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    return add_or_average(0, args, given);
}

static PyObject *average(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    return add_or_average(1, args, given);
}
