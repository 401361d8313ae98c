/* A plan: which positions of each line count, and where they lie among the packed rows.
 *
 * Planning reads each length and each entry of a mask once, checks it, and keeps its own copy. Python cannot change a
 * plan, so a kernel has only to check that its arrays have the plan's shape.
 */

typedef struct {
    int64_t start, count; /* its rows among the packed rows of its group */
    int64_t limit;        /* its length; the mask, if any, chooses among the positions below it */
} Line;

typedef struct {
    Shape shape; /* [groups..., lines..., width]; with `widthless`, the width is 1 and has no axis */
    int group_axes, widthless, outer;
    int64_t groups, per_group, lines, width, largest;
    int64_t *totals;
    uint8_t *mask; /* 0 or 1 for each position, or NULL */
    Line line[];
} Plan;

#define FAR (INT64_C(1) << 56) /* more positions than any plan has */

static const char PLAN[] = "rfx.plan";

static void free_plan(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, PLAN)); }

static int read_plan(const Plan **plan, PyObject *object) {
    *plan = PyCapsule_GetPointer(object, PLAN);
    return *plan != NULL;
}

/* Reads an array of the plan's shape, followed by that of a row. */
static int read_padded(Call *call, Array *a, Rows *r, const Plan *p, PyObject *object, PyObject *axes) {
    return read_array(call, a, object, axes) && expand(a, &p->shape) && as_rows(r, a, p->outer, p->widthless);
}

/* Reads an array [groups..., extent, row...] that has room for each group's rows. */
static int read_packed(Call *call, Array *a, Rows *r, const Plan *p, PyObject *object, PyObject *axes) {
    Shape groups = p->shape;
    groups.ndim = p->group_axes;
    return read_array(call, a, object, axes) && expand(a, &groups) && as_rows(r, a, p->group_axes, 0) &&
           require(p->largest <= r->width, "there are fewer packed rows than the plan has");
}

static int64_t count_true(const uint8_t *mask, int64_t n) {
    int64_t total = 0;
    for (int64_t i = 0; i < n;) {
        uint8_t part = 0; /* summing in bytes lets the compiler take a whole vector of them at a time */
        for (int64_t end = MIN(n, i + 240); i < end; i++) part += mask[i];
        total += part;
    }
    return total;
}

/* The end of the stretch of positions from t on that all count, or that all do not. */
INLINE int64_t stretch_end(const Plan *p, int64_t line, int64_t t, int64_t end, int counts) {
    if (!p->mask) return counts ? MAX(t, MIN(end, p->line[line].limit)) : t < p->line[line].limit ? t : end;
    for (const uint8_t *mask = p->mask + line * p->width; t < end && mask[t] == counts;) t++;
    return t;
}

/* ---- Planning ---- */

/* Positions along `axis` are valid below these sizes. */
typedef struct {
    Array sizes;
    Rows rows;
    int64_t axis, inner; /* inner: how many lines pass until the position along the axis changes */
} Bound;

static int read_bound(Call *call, Bound *b, const Plan *p, PyObject *given) {
    if (!require(length_of(given, &PyTuple_Type) == 3, "a bound is an axis, sizes and their axes")) return 0;
    if (!integer(PyTuple_GetItem(given, 0), &b->axis)) return 0;
    if (!require(0 <= b->axis && b->axis < p->shape.ndim, "no such axis")) return 0;
    b->inner = volume(&p->shape, b->axis + 1, p->outer);
    return read_integers(call, &b->sizes, PyTuple_GetItem(given, 1), PyTuple_GetItem(given, 2), &p->shape) &&
           as_rows(&b->rows, &b->sizes, p->outer, p->widthless);
}

/* Whether a line is valid along an outer axis depends on the position in the line, as in a time-major order. */
INLINE int varies(const Plan *p, const Bound *b) { return b->axis < p->outer && b->rows.step && p->width > 1; }

INLINE int64_t position_along(const Plan *p, const Bound *b, int64_t line) {
    return (b->inner == 1 ? line : line / b->inner) % p->shape.size[b->axis];
}

INLINE int64_t size_at(const Bound *b, const char *at) {
    return load_integer(at, b->sizes.itemsize, b->sizes.is_unsigned);
}

/* Gives each line the length that a bound along the width says, or 0 if another one makes the line padding.
 * Finding a line takes divisions, so that is done once for each run of lines along their last axis. */
static void apply_bound(Plan *p, const Bound *b) {
    int last = p->outer - 1;
    int64_t run = last < 0 ? 1 : p->shape.size[last], stride = last < 0 ? 0 : b->sizes.stride[last];
    for (int64_t first = 0; first < p->lines; first += run) {
        const char *sizes = line_of(&b->rows, first);
        int64_t position = b->axis == p->outer ? 0 : position_along(p, b, first);
        for (int64_t i = 0; i < run; i++, position += b->axis == last) {
            int64_t size = size_at(b, sizes + i * stride), *limit = &p->line[first + i].limit;
            *limit = b->axis == p->outer ? size : position < size ? *limit : 0;
        }
    }
}

static void find_limits(Plan *p, const Bound *bounds, int count) {
    for (int64_t line = 0; line < p->lines; line++) p->line[line].limit = p->width;
    if (!p->width) return; /* then the sizes may be empty */
    for (const Bound *b = bounds; b < bounds + count; b++)
        if (b->axis == p->outer) apply_bound(p, b);
    for (const Bound *b = bounds; b < bounds + count; b++)
        if (b->axis != p->outer && !varies(p, b)) apply_bound(p, b);
}

static int64_t choose(Plan *p, const Bound *bounds, int count, const Rows *given, int64_t line) {
    uint8_t *restrict mask = p->mask + line * p->width;
    int64_t limit = p->line[line].limit, step = given ? given->step : 0;
    const char *restrict from = given ? line_of(given, line) : "\1";
    if (step == 1) for (int64_t t = 0; t < limit; t++) mask[t] = from[t] != 0;
    else for (int64_t t = 0; t < limit; t++) mask[t] = from[t * step] != 0;
    memset(mask + limit, 0, p->width - limit);
    for (const Bound *b = bounds; b < bounds + count; b++) {
        if (!varies(p, b)) continue;
        const char *sizes = line_of(&b->rows, line);
        for (int64_t t = 0, at = position_along(p, b, line); t < limit; t++)
            mask[t] &= at < size_at(b, sizes + t * b->rows.step);
    }
    return count_true(mask, limit);
}

static int longer_first(const void *a, const void *b) {
    const Line *x = *(Line *const *)a, *y = *(Line *const *)b;
    return x->count != y->count ? (x->count < y->count) - (x->count > y->count) : (x > y) - (x < y);
}

static int sort_starts(Call *call, Plan *p) {
    if (!p->lines) return 1;
    Line **order = scratch(call, product(p->per_group, sizeof(Line *)));
    for (int64_t group = 0; order && group < p->groups; group++) {
        for (int64_t i = 0; i < p->per_group; i++) order[i] = &p->line[group * p->per_group + i];
        qsort(order, p->per_group, sizeof *order, longer_first);
        for (int64_t i = 0, start = 0; i < p->per_group; i++) order[i]->start = start, start += order[i]->count;
    }
    return order != NULL;
}

static int read_frame(Plan *p, PyObject *shape, PyObject *groups, PyObject *widthless) {
    int64_t group_axes;
    if (!read_shape(&p->shape, shape)) return 0;
    p->widthless = widthless == Py_True, p->largest = 0, p->outer = p->shape.ndim - !p->widthless;
    if (!integer(groups, &group_axes) || !require(0 <= group_axes && group_axes <= p->outer, "no such axis")) return 0;
    p->group_axes = group_axes, p->width = p->widthless ? 1 : p->shape.size[p->outer];
    p->groups = volume(&p->shape, 0, p->group_axes), p->per_group = volume(&p->shape, p->group_axes, p->outer);
    p->lines = product(p->groups, p->per_group);
    int64_t most = MAX(MAX(p->lines, p->groups), product(p->lines, p->width));
    return require(product(p->lines, p->width) >= 0 && most < FAR, "the shape is too large");
}

static Plan *new_plan(const Plan *frame, int holes) {
    Plan *p = malloc(sizeof(Plan) + frame->lines * (sizeof(Line) + holes * frame->width) + frame->groups * 8);
    if (!p) return (Plan *)PyErr_NoMemory();
    *p = *frame;
    p->totals = (int64_t *)(p->line + p->lines);
    p->mask = holes ? (uint8_t *)(p->totals + p->groups) : NULL;
    return p;
}

static PyObject *plan(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Plan frame;
    Bound bounds[MAX_AXES];
    Array mask;
    Rows chosen;
    if (!begin(&call, args, given, 7) || !read_frame(&frame, args[0], args[1], args[2])) return finish(&call);
    Py_ssize_t count = length_of(args[3], &PyTuple_Type);
    if (!require(0 <= count && count <= MAX_AXES, "there are too many bounds")) return finish(&call);
    int masked = args[4] != Py_None, holes = masked;
    for (int i = 0; i < count; i++) {
        if (!read_bound(&call, &bounds[i], &frame, PyTuple_GetItem(args[3], i))) return finish(&call);
        holes |= varies(&frame, &bounds[i]);
    }
    if (masked && !(read_padded(&call, &mask, &chosen, &frame, args[4], args[5]) &&
                    require(chosen.bytes == 1, "the mask has not one byte for each position")))
        return finish(&call);

    Plan *p = new_plan(&frame, holes);
    if (!p) return finish(&call);
    find_limits(p, bounds, count);
    for (int64_t group = 0, line = 0; group < p->groups; group++) {
        int64_t total = 0;
        for (int64_t end = line + p->per_group; line < end; line++) {
            int64_t limit = p->line[line].limit;
            if (limit < 0 || limit > p->width) return free(p), call.result = Py_NewRef(Py_None), finish(&call);
            p->line[line] = (Line){total, limit, limit};
            if (holes) p->line[line].count = choose(p, bounds, count, masked ? &chosen : NULL, line);
            total += p->line[line].count;
        }
        p->totals[group] = total, p->largest = MAX(p->largest, total);
    }
    if (args[6] != Py_True || sort_starts(&call, p)) call.result = PyCapsule_New(p, PLAN, free_plan);
    if (!call.result) free(p);
    return finish(&call);
}

/* ---- Plans from plans ---- */

/* Completes a plan whose lines have new limits, and hands it over. Its width is an int, or None for the longest. */
static PyObject *with_limits(Plan *p, PyObject *width) {
    int64_t longest = 0;
    p->largest = 0;
    for (int64_t group = 0, line = 0; group < p->groups; group++) {
        uint64_t total = 0;
        for (int64_t end = line + p->per_group; line < end; total += p->line[line++].limit) {
            p->line[line].start = total, p->line[line].count = p->line[line].limit;
            longest = MAX(longest, p->line[line].limit);
        }
        p->totals[group] = total, p->largest = MAX(p->largest, (int64_t)total);
    }
    p->width = longest, p->shape.ndim = p->outer, p->widthless = 0;
    PyObject *capsule = NULL;
    if (!PyErr_Occurred() && (width == Py_None || integer(width, &p->width)) && append_size(&p->shape, p->width) &&
        require(longest <= p->width && (uint64_t)product(p->lines, p->width) < FAR, "the lines do not fit the width"))
        capsule = PyCapsule_New(p, PLAN, free_plan);
    if (!capsule) free(p);
    return capsule;
}

/* A bound of a slice as a position in a line of this length. */
INLINE int64_t position(int64_t bound, int64_t length) {
    return MAX(0, MIN(bound < 0 ? bound + length : bound, length));
}

static PyObject *cut(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    const Plan *from;
    Bound bounds[3]; /* start, stop and size */
    static int64_t beyond = INT64_MAX;
    if (!begin(&call, args, given, 4) || !read_plan(&from, args[0])) return NULL;
    Shape outer = from->shape;
    outer.ndim = from->outer;
    int three = length_of(args[1], &PyTuple_Type) == 3 && length_of(args[2], &PyTuple_Type) == 3;
    if (!require(three, "expected a start, a stop and a size, and their axes")) return NULL;
    for (int i = 0; i < 3; i++) {
        PyObject *bound = PyTuple_GetItem(args[1], i), *axes = PyTuple_GetItem(args[2], i);
        if (bound == Py_None) constant(&bounds[i].sizes, &beyond, 8, &outer);
        else if (!read_integers(&call, &bounds[i].sizes, bound, axes, &outer)) return finish(&call);
        if (!as_rows(&bounds[i].rows, &bounds[i].sizes, outer.ndim, 1)) return finish(&call);
    }
    PyObject *firsts = PyByteArray_FromStringAndSize(NULL, 8 * from->lines);
    Plan *p = firsts ? new_plan(from, 0) : NULL;
    int64_t *first = p ? (int64_t *)PyByteArray_AsString(firsts) : NULL;
    for (int64_t line = 0, at[3]; p && line < p->lines; line++) {
        for (int i = 0; i < 3; i++) at[i] = size_at(&bounds[i], line_of(&bounds[i].rows, line));
        first[line] = position(at[0], from->line[line].limit);
        p->line[line].limit = MAX(0, MIN(position(at[1], from->line[line].limit) - first[line], at[2]));
    }
    PyObject *capsule = p ? with_limits(p, args[3]) : NULL;
    if (capsule) call.result = Py_BuildValue("ONL", firsts, capsule, (long long)p->width);
    Py_XDECREF(firsts);
    return finish(&call);
}

static PyObject *chain(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    const Plan *from;
    if (!begin(&call, args, given, 2) || !require(length_of(args[0], &PyList_Type) > 0, "there is nothing to chain"))
        return NULL;
    Plan *p = read_plan(&from, PyList_GetItem(args[0], 0)) ? new_plan(from, 0) : NULL;
    if (!p) return NULL;
    memset(p->line, 0, p->lines * sizeof(Line));
    for (Py_ssize_t i = 0; i < PyList_Size(args[0]) && read_plan(&from, PyList_GetItem(args[0], i)); i++) {
        int fits = from->outer == p->outer && !memcmp(from->shape.size, p->shape.size, 8 * p->outer);
        if (!require(fits, "the plans do not fit together")) break;
        for (int64_t line = 0; line < p->lines; line++)
            p->line[line].limit = MIN(FAR, p->line[line].limit + from->line[line].limit);
    }
    PyObject *capsule = with_limits(p, args[1]);
    return capsule ? Py_BuildValue("NL", capsule, (long long)p->width) : NULL;
}

/* ---- What Python may ask of a plan ---- */

static PyObject *largest(PyObject *module, PyObject *object) {
    const Plan *p;
    return read_plan(&p, object) ? PyLong_FromLongLong(p->largest) : NULL;
}

static PyObject *has_mask(PyObject *module, PyObject *object) {
    const Plan *p;
    return read_plan(&p, object) ? PyBool_FromLong(p->mask != NULL) : NULL;
}

enum { STARTS, COUNTS, LIMITS, TOTALS, MASK, OFFSETS };

static PyObject *column(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    const Plan *p;
    int64_t which;
    if (!begin(&call, args, given, 2) || !read_plan(&p, args[0]) || !integer(args[1], &which)) return NULL;
    if (which == TOTALS) return PyByteArray_FromStringAndSize((char *)p->totals, p->groups * 8);
    if (which == MASK)
        return p->mask ? PyByteArray_FromStringAndSize((char *)p->mask, p->lines * p->width) : Py_NewRef(Py_None);
    if (!require(STARTS <= which && which <= OFFSETS, "no such column")) return NULL;
    PyObject *result = PyByteArray_FromStringAndSize(NULL, 8 * (p->lines + (which == OFFSETS)));
    int64_t *to = result ? (int64_t *)PyByteArray_AsString(result) : NULL, total = 0;
    if (to && which == OFFSETS) *to++ = 0;
    for (const Line *line = p->line; to && line < p->line + p->lines; line++) {
        total += line->count;
        *to++ = which == STARTS ? line->start : which == COUNTS ? line->count : which == LIMITS ? line->limit : total;
    }
    return result;
}

static PyObject *positions(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    const Plan *p;
    int64_t extent;
    if (!begin(&call, args, given, 2) || !read_plan(&p, args[0]) || !integer(args[1], &extent)) return NULL;
    int64_t bytes = product(product(p->groups, extent), 8);
    if (!require(bytes >= 0 && p->largest <= extent, "there are fewer packed rows than the plan has")) return NULL;
    PyObject *result = PyByteArray_FromStringAndSize(NULL, bytes);
    for (int64_t group = 0; result && group < p->groups; group++) {
        int64_t *to = (int64_t *)PyByteArray_AsString(result) + group * extent;
        for (const Line *line = p->line + group * p->per_group, *end = line + p->per_group; line < end; line++)
            for (int64_t k = 0; k < line->count; k++) to[line->start + k] = k;
        for (int64_t k = p->totals[group]; k < extent; k++) to[k] = 0;
    }
    return result;
}

static PyObject *has_totals(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    const Plan *p;
    Array sizes;
    Rows rows;
    if (!begin(&call, args, given, 3) || !read_plan(&p, args[0])) return NULL;
    Shape groups = p->shape;
    groups.ndim = p->group_axes;
    if (!read_integers(&call, &sizes, args[1], args[2], &groups) || !as_rows(&rows, &sizes, p->group_axes, 1))
        return finish(&call);
    int same = 1;
    for (int64_t group = 0; group < p->groups; group++)
        same &= p->totals[group] == load_integer(line_of(&rows, group), sizes.itemsize, sizes.is_unsigned);
    return call.result = PyBool_FromLong(same), finish(&call);
}

static PyObject *extremes(PyObject *module, PyObject *object) {
    Call call;
    Array a;
    Rows rows;
    begin(&call, &object, 1, 1);
    if (!read_integer_array(&call, &a, object, Py_None) || !as_rows(&rows, &a, a.shape.ndim, 1)) return finish(&call);
    int64_t low = 0;
    uint64_t high = 0;
    for (int64_t i = 0; i < rows.lines; i++) {
        int64_t value = load_integer(line_of(&rows, i), a.itemsize, a.is_unsigned && a.itemsize < 8);
        if (value < 0 && !a.is_unsigned) low = MIN(low, value);
        else high = MAX(high, (uint64_t)value);
    }
    return call.result = Py_BuildValue("LK", (long long)low, (unsigned long long)high), finish(&call);
}

/* `args` are the engine, int64 lengths, and a Rule. The lengths of padding may be anything, so this wraps around. */
static PyObject *derive(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Array a, result;
    Rows rows;
    int64_t times, plus, step, most = INT64_MAX;
    if (!begin(&call, args, given, 7) || !integer(args[2], &times) || !integer(args[3], &plus) ||
        !integer(args[4], &step) || (args[5] != Py_None && !integer(args[5], &most)) ||
        !require(step > 0, "the step is not positive") || !read_integer_array(&call, &a, args[1], Py_None) ||
        !require(a.itemsize == 8, "the lengths are not int64") || !as_rows(&rows, &a, a.shape.ndim, 1) ||
        !make_result(&call, &result, &a, &a.shape, NULL))
        return finish(&call);
    for (int64_t i = 0; i < rows.lines; i++) {
        int64_t length = load_integer(line_of(&rows, i), 8, 0), size = (int64_t)((uint64_t)length * times + plus);
        size = args[6] == Py_True && length <= 0 ? 0 : MIN(MAX(size, 0) / step, most);
        memcpy(result.data + 8 * i, &size, 8);
    }
    return finish(&call);
}
