/* The kernels that move rows of any dtype by a plan: pack, pad, keep, copy, join and slide. */

typedef struct {
    const Plan *plan;
    Rows source, backup;
    int has_backup;
    char *result;
    Fill fill;
    int64_t bytes, extent, parts; /* bytes: of a row */
} Move;

/* The packed rows [k, k_end) of a part of a line. */
INLINE void rows_of_part(const Plan *p, Part part, int64_t *k, int64_t *k_end) {
    Line line = p->line[part.line];
    const uint8_t *mask = p->mask ? p->mask + part.line * p->width : NULL;
    int64_t before = mask ? count_true(mask, part.t) : MIN(part.t, line.count);
    *k = line.start + before;
    if (part.end == p->width) *k_end = line.start + line.count;
    else *k_end = mask ? *k + count_true(mask + part.t, part.end - part.t) : line.start + MIN(part.end, line.count);
}

/* `args` are the engine, the shape, and an array of the dtype. */
static PyObject *zeros(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Array like, result;
    Shape shape;
    Writer writer = {.zeroed = 1};
    if (begin(&call, args, given, 3) && read_shape(&shape, args[1]) && read_array(&call, &like, args[2], Py_None) &&
        make_result(&call, &result, &like, &shape, &writer))
        write_zeros(&writer, result.data, volume(&shape, 0, shape.ndim) * like.itemsize), end_streams();
    return finish(&call);
}

/* ---- pack ---- */

INLINE void select_rows(int size, const Writer *w, const Rows *s, const uint8_t *mask, int64_t t, int64_t count,
                        char *to, const char *from) {
    int64_t step = s->step;
    if (size) /* a mispredicted branch costs more than a word: store each one, and keep it by moving on */
        for (int64_t k = 0; k < count; t++) {
            int64_t keep = mask[t];
            memcpy(to + k * size, from + t * step, size);
            k += keep;
        }
    else
        for (int64_t picks[PICKS], n; count > 0; count -= n, to += n * s->bytes) {
            int64_t most = MIN(PICKS, count);
            for (n = 0; n < most; n += mask[t++]) picks[n] = t;
            copy_picked(w, s, to, from, picks, n);
        }
}

static void pack_tasks(void *job, int64_t first, int64_t end) {
    const Move *m = job;
    const Plan *p = m->plan;
    const Rows *s = &m->source;
    const Writer *w = &m->fill.writer;
    for (int64_t task = first, k, k_end; task < end; task++) {
        Part part = part_of(task, m->parts, p->width);
        rows_of_part(p, part, &k, &k_end);
        int64_t group = p->groups == 1 ? 0 : part.line / p->per_group;
        char *to = m->result + group * m->extent * s->bytes;
        if (p->mask) {
            const uint8_t *mask = p->mask + part.line * p->width;
            BY_ROW_SIZE(s, select_rows, w, s, mask, part.t, k_end - k, to + k * s->bytes, line_of(s, part.line))
        } else
            copy_rows(w, s, to + k * s->bytes, line_of(s, part.line), part.t, k_end - k, 1);
        if (task + 1 == (group + 1) * p->per_group * m->parts)
            fill_bytes(&m->fill, to + p->totals[group] * s->bytes, (m->extent - p->totals[group]) * s->bytes);
    }
}

static PyObject *pack(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Move m;
    Array source, result;
    Shape shape = {0};
    if (!begin(&call, args, given, 6) || !read_plan(&m.plan, args[1])) return NULL;
    const Plan *p = m.plan;
    if (read_padded(&call, &source, &m.source, p, args[2], args[3]) && integer(args[4], &m.extent) &&
        require(p->largest <= m.extent, "there are fewer packed rows than the plan has") &&
        read_fill(&m.fill, args[5], source.itemsize) && append(&shape, &p->shape, 0, p->group_axes) &&
        append_size(&shape, m.extent) && append(&shape, &source.shape, p->shape.ndim, source.shape.ndim) &&
        make_result(&call, &result, &source, &shape, &m.fill.writer)) {
        int64_t bytes = p->groups * m.extent * m.source.bytes;
        m.result = result.data;
        if (!p->lines) fill_bytes(&m.fill, m.result, bytes);
        else if (bytes) run_lines(&call, pack_tasks, &m, &m.parts, p->lines, p->width, bytes);
    }
    return finish(&call);
}

/* ---- pad ---- */

/* Writes the positions [t, end) of a line that take no packed row: the backup within its length, else the fill. */
INLINE void blank_rows(const Move *m, int64_t line, char *to, int64_t t, int64_t end) {
    const Writer *w = &m->fill.writer;
    int64_t stop = m->has_backup ? MAX(t, MIN(end, m->plan->line[line].limit)) : t;
    if (stop > t) copy_rows(w, &m->backup, to + t * m->bytes, line_of(&m->backup, line), t, stop - t, 1);
    fill_bytes(&m->fill, to + stop * m->bytes, (end - stop) * m->bytes);
}

INLINE void spread_rows(int size, const Move *m, Part part, int64_t k, int64_t k_end, char *to, const char *from) {
    const Rows *s = &m->source;
    const Writer *w = &m->fill.writer;
    int64_t t = part.t, step = s->step;
    if (size) { /* without a branch, as in select_rows */
        const uint8_t *mask = m->plan->mask + part.line * m->plan->width;
        blank_rows(m, part.line, to, t, part.end);
        for (; k < k_end; t++) {
            uint64_t word = 0, other = 0, keep = mask[t];
            memcpy(&word, from + k * step, size), memcpy(&other, to + t * size, size);
            word = other ^ ((word ^ other) & -keep);
            memcpy(to + t * size, &word, size);
            k += keep;
        }
        return;
    }
    while (k < k_end) {
        int64_t start = stretch_end(m->plan, part.line, t, part.end, 0);
        blank_rows(m, part.line, to, t, start);
        t = stretch_end(m->plan, part.line, start, part.end, 1);
        copy_rows(w, s, to + start * s->bytes, from, k, t - start, 1);
        k += t - start;
    }
    blank_rows(m, part.line, to, t, part.end);
}

static void pad_tasks(void *job, int64_t first, int64_t end) {
    const Move *m = job;
    const Plan *p = m->plan;
    const Rows *s = &m->source;
    const Writer *w = &m->fill.writer;
    for (int64_t task = first, k, k_end; task < end; task++) {
        Part part = part_of(task, m->parts, p->width);
        rows_of_part(p, part, &k, &k_end);
        const char *from = line_of(s, p->groups == 1 ? 0 : part.line / p->per_group);
        char *to = m->result + part.line * p->width * s->bytes;
        if (p->mask) {
            BY_ROW_SIZE(s, spread_rows, m, part, k, k_end, to, from)
        } else {
            copy_rows(w, s, to + part.t * s->bytes, from, k, k_end - k, 1);
            blank_rows(m, part.line, to, part.t + k_end - k, part.end);
        }
    }
}

static PyObject *pad(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Move m;
    Array source, backup, result;
    if (!begin(&call, args, given, 7) || !read_plan(&m.plan, args[1])) return NULL;
    const Plan *p = m.plan;
    Shape shape = p->shape;
    m.has_backup = args[5] != Py_None;
    if (!read_packed(&call, &source, &m.source, p, args[2], args[3]) || !read_fill(&m.fill, args[4], source.itemsize) ||
        !append(&shape, &source.shape, p->group_axes + 1, source.shape.ndim))
        return finish(&call);
    if (m.has_backup && !(read_array(&call, &backup, args[5], args[6]) && expand_wholly(&backup, &shape) &&
                          require(backup.itemsize == source.itemsize, "the backup has another dtype") &&
                          as_rows(&m.backup, &backup, p->outer, p->widthless)))
        return finish(&call);
    if (make_result(&call, &result, &source, &shape, &m.fill.writer)) {
        int64_t bytes = p->lines * p->width * (m.bytes = m.source.bytes);
        m.result = result.data;
        if (bytes) run_lines(&call, pad_tasks, &m, &m.parts, p->lines, p->width, bytes);
    }
    return finish(&call);
}

/* ---- keep ---- */

static void keep_tasks(void *job, int64_t first, int64_t end) {
    const Move *m = job;
    const Plan *p = m->plan;
    const Rows *s = &m->source;
    const Writer *w = &m->fill.writer;
    for (int64_t task = first; task < end; task++) {
        Part part = part_of(task, m->parts, p->width);
        const char *from = line_of(s, part.line);
        char *to = m->result + part.line * p->width * s->bytes;
        for (int64_t t = part.t, stop; t < part.end;) {
            stop = stretch_end(p, part.line, t, part.end, 1);
            copy_rows(w, s, to + t * s->bytes, from, t, stop - t, 1);
            t = stretch_end(p, part.line, stop, part.end, 0);
            if (m->has_backup) copy_rows(w, &m->backup, to + stop * s->bytes, m->backup.data, 0, t - stop, 1);
            else fill_bytes(&m->fill, to + stop * s->bytes, (t - stop) * s->bytes);
        }
    }
}

/* Makes the first row that counts the backup of all others. */
static int find_spare(Move *m) {
    const Plan *p = m->plan;
    for (int64_t line = 0; line < p->lines; line++) {
        if (!p->line[line].count) continue;
        m->backup = m->source, m->backup.step = 0;
        m->backup.data = line_of(&m->source, line) + stretch_end(p, line, 0, p->width, 0) * m->source.step;
        return 1;
    }
    return 0;
}

static PyObject *keep(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Move m;
    Array source, result;
    if (!begin(&call, args, given, 5) || !read_plan(&m.plan, args[1])) return NULL;
    const Plan *p = m.plan;
    if (read_padded(&call, &source, &m.source, p, args[2], Py_None) && read_fill(&m.fill, args[3], source.itemsize) &&
        make_result(&call, &result, &source, &source.shape, &m.fill.writer)) {
        int64_t bytes = p->lines * p->width * m.source.bytes;
        m.result = result.data, m.has_backup = bytes && args[4] == Py_True && find_spare(&m);
        if (bytes) run_lines(&call, keep_tasks, &m, &m.parts, p->lines, p->width, bytes);
    }
    return finish(&call);
}

/* ---- copy, join and slide ---- */

enum { FLIP_SOURCE = 1, FLIP_TARGET = 2, ONE_SOURCE = 4, ONE_TARGET = 8 };

typedef struct {
    const Plan *from, *to;
    Rows source, first;
    Array firsts;
    char *result;
    Fill fill;
    int fills_head, fills_tail;
    int64_t flips, repeats, parts; /* repeats: how many lines of the arrays share one of the plans */
} Copy;

/* Writes a part of a line of m rows from one of n. */
INLINE void copy_part(const Copy *c, Part part, char *to, int64_t m, const char *from, int64_t n, int64_t shift) {
    int64_t bytes = c->source.bytes;
    int from_end = c->flips & FLIP_SOURCE, to_end = c->flips & FLIP_TARGET;
    shift = MAX(-FAR, MIN(shift, FAR));
    /* Counted from their ends if flipped, the target's rows [low, high) are the source's, less the shift. */
    int64_t low = MIN(m, MAX(0, -shift)), high = MAX(low, MIN(m, n - shift));
    int64_t t = MIN(part.end, MAX(part.t, to_end ? m - high : low));
    int64_t stop = MAX(t, MIN(part.end, to_end ? m - low : high));
    int64_t row = shift + (to_end ? m - 1 - t : t);
    if (c->fills_head) fill_bytes(&c->fill, to + part.t * bytes, (t - part.t) * bytes);
    copy_rows(&c->fill.writer, &c->source, to + t * bytes, from, from_end ? n - 1 - row : row, stop - t,
              !from_end == !to_end ? 1 : -1);
    if (c->fills_tail) fill_bytes(&c->fill, to + stop * bytes, (part.end - stop) * bytes);
}

static void copy_tasks(void *job, int64_t first, int64_t end) {
    const Copy *c = job;
    for (int64_t task = first; task < end; task++) {
        Part part = part_of(task, c->parts, c->to->width);
        int64_t line = c->repeats == 1 ? part.line : part.line / c->repeats;
        int64_t shift = load_integer(line_of(&c->first, line), c->firsts.itemsize, c->firsts.is_unsigned);
        copy_part(c, part, c->result + part.line * c->to->width * c->source.bytes, c->to->line[line].limit,
                  line_of(&c->source, part.line), c->from->line[line].limit, shift);
    }
}

/* Reads a source [lines..., between..., width, row...], and gives the result's shape. */
static int read_lines(Call *call, Copy *c, Array *source, Shape *shape, PyObject *object, PyObject *axes,
                      int64_t between) {
    const Plan *from = c->from, *to = c->to;
    *shape = to->shape, shape->ndim = to->outer;
    int fits = !from->mask && !to->mask && from->outer == to->outer && 0 <= between && between < MAX_AXES;
    if (!require(fits && !memcmp(from->shape.size, shape->size, 8 * to->outer), "the plans do not fit together") ||
        !read_array(call, source, object, axes) || !expand(source, shape) ||
        !append(shape, &source->shape, to->outer, to->outer + between))
        return 0;
    Shape padded = *shape;
    c->repeats = volume(shape, to->outer, shape->ndim);
    return (from->widthless || append_size(&padded, from->width)) && expand(source, &padded) &&
           as_rows(&c->source, source, shape->ndim, from->widthless) &&
           (to->widthless || append_size(shape, to->width)) &&
           append(shape, &source->shape, padded.ndim, source->shape.ndim);
}

static void run_copy(Call *call, Copy *c) {
    const Rows *s = &c->source;
    int64_t width = c->to->width, written = c->fills_head ? width : MIN(c->from->width, width);
    if (s->bytes && width) run_lines(call, copy_tasks, c, &c->parts, s->lines, width, s->lines * written * s->bytes);
}

static PyObject *copy(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Copy c;
    Array source, result;
    Shape shape;
    int64_t between;
    if (!begin(&call, args, given, 9) || !read_plan(&c.from, args[1]) || !read_plan(&c.to, args[2])) return NULL;
    Shape outer = c.to->shape;
    outer.ndim = c.to->outer;
    if (integer(args[5], &between) && read_lines(&call, &c, &source, &shape, args[3], args[4], between) &&
        read_integers(&call, &c.firsts, args[6], Py_None, &outer) && as_rows(&c.first, &c.firsts, outer.ndim, 1) &&
        integer(args[7], &c.flips) && read_fill(&c.fill, args[8], source.itemsize) &&
        make_result(&call, &result, &source, &shape, &c.fill.writer)) {
        c.result = result.data, c.fills_head = c.fills_tail = 1;
        run_copy(&call, &c);
    }
    return finish(&call);
}

static PyObject *join(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Copy c;
    Array source, result;
    Shape shape;
    int64_t between, *shifts;
    if (!begin(&call, args, given, 4) || !read_plan(&c.to, args[1]) || !integer(args[3], &between)) return NULL;
    Py_ssize_t count = length_of(args[2], &PyTuple_Type);
    if (!require(count > 0, "there is nothing to join") || !(shifts = scratch(&call, c.to->lines * 8)))
        return finish(&call);
    constant(&c.firsts, shifts, 8, &(Shape){1, {c.to->lines}});
    c.firsts.stride[0] = 8, c.flips = c.fills_head = 0;
    as_rows(&c.first, &c.firsts, 1, 1);
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *part = PyTuple_GetItem(args[2], i);
        if (!require(length_of(part, &PyTuple_Type) == 3, "a part is a plan, an array and its axes") ||
            !read_plan(&c.from, PyTuple_GetItem(part, 0)) ||
            !read_lines(&call, &c, &source, &shape, PyTuple_GetItem(part, 1), PyTuple_GetItem(part, 2), between))
            break;
        if (!i && !(read_fill(&c.fill, Py_None, source.itemsize) &&
                    make_result(&call, &result, &source, &shape, &c.fill.writer)))
            break;
        int same = source.itemsize == result.itemsize && shape.ndim == result.shape.ndim;
        if (!require(same && !memcmp(shape.size, result.shape.size, 8 * shape.ndim), "the parts do not fit together"))
            break;
        c.result = result.data, c.fills_tail = i == count - 1;
        run_copy(&call, &c);
        for (int64_t line = 0; line < c.to->lines; line++)
            shifts[line] = MAX(-FAR, shifts[line] - c.from->line[line].limit);
        release(&call, MIN(call.holds, 2)); /* the first part and the result stay */
    }
    return finish(&call);
}

typedef struct {
    Copy copy; /* of whose plans there is only `to` */
    int64_t shift, extent;
} Slide;

static void slide_tasks(void *job, int64_t first, int64_t end) {
    const Slide *j = job;
    const Copy *c = &j->copy;
    const Plan *p = c->to;
    const Rows *s = &c->source;
    int one_source = c->flips & ONE_SOURCE, one_target = c->flips & ONE_TARGET;
    for (int64_t task = first; task < end; task++) {
        Part part = part_of(task, c->parts, one_target ? 1 : p->width);
        Line line = p->line[part.line];
        int64_t group = p->groups == 1 ? 0 : part.line / p->per_group, m = one_target ? 1 : line.count;
        char *rows = c->result + (one_target ? part.line : group * j->extent) * s->bytes;
        const char *from = one_source ? line_of(s, part.line) : line_of(s, group) + line.start * s->step;
        part.t = MIN(part.t, m), part.end = MIN(part.end, m);
        copy_part(c, part, one_target ? rows : rows + line.start * s->bytes, m, from,
                  one_source ? MIN(1, line.count) : line.count, j->shift);
        if (!one_target && task + 1 == (group + 1) * p->per_group * c->parts)
            fill_bytes(&c->fill, rows + p->totals[group] * s->bytes, (j->extent - p->totals[group]) * s->bytes);
    }
}

static PyObject *slide(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Slide j;
    Copy *c = &j.copy;
    Array source, result;
    if (!begin(&call, args, given, 8) || !read_plan(&c->to, args[1]) || !integer(args[4], &j.extent) ||
        !integer(args[5], &j.shift) || !integer(args[6], &c->flips))
        return NULL;
    const Plan *p = c->to;
    int one_source = c->flips & ONE_SOURCE, one_target = c->flips & ONE_TARGET;
    Shape outer = p->shape, shape = p->shape;
    outer.ndim = p->outer, shape.ndim = one_target ? p->outer : p->group_axes;
    if (require(p->largest <= j.extent, "there are fewer packed rows than the plan has") &&
        (one_source ? read_array(&call, &source, args[2], args[3]) && expand(&source, &outer) &&
                          as_rows(&c->source, &source, p->outer, 1)
                    : read_packed(&call, &source, &c->source, p, args[2], args[3])) &&
        read_fill(&c->fill, args[7], source.itemsize) && (one_target || append_size(&shape, j.extent)) &&
        append(&shape, &source.shape, one_source ? p->outer : p->group_axes + 1, source.shape.ndim) &&
        make_result(&call, &result, &source, &shape, &c->fill.writer)) {
        int64_t bytes = volume(&shape, 0, shape.ndim) * source.itemsize;
        c->result = result.data, c->fills_head = c->fills_tail = 1;
        if (!p->lines) fill_bytes(&c->fill, c->result, bytes);
        else if (bytes) run_lines(&call, slide_tasks, &j, &c->parts, p->lines, one_target ? 1 : p->width, bytes);
    }
    return finish(&call);
}
