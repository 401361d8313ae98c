/* The kernel that takes rows by an index, and the reading of indices that it shares with `add`. */

/* What an index outside its line means, as ../../plans.py says. */
enum { STRICT, CLIP, FROM_END, SKIP, MIRROR };

/* Each valid position of the target names a row of its group's line in the source. */
typedef struct {
    const Plan *source, *target;
    Array indices;
    Rows index;
    int64_t mode;
    _Atomic int refused;
} Picks;

/* `args` are the two plans, the index, its axes and the mode. */
static int read_picks(Call *call, Picks *k, PyObject *const *args) {
    k->refused = 0;
    if (!read_plan(&k->source, args[0]) || !read_plan(&k->target, args[1]) || !integer(args[4], &k->mode)) return 0;
    const Plan *s = k->source, *t = k->target;
    int fits = !s->mask && s->outer == t->group_axes && !memcmp(s->shape.size, t->shape.size, 8 * s->outer);
    return require(fits, "the plans do not fit together") &&
           require(STRICT <= k->mode && k->mode <= MIRROR, "no such mode") &&
           read_integers(call, &k->indices, args[2], args[3], &t->shape) &&
           as_rows(&k->index, &k->indices, t->outer, t->widthless);
}

/* Turns n indices into rows below the limit, or -1. Returns whether one was refused. */
INLINE int resolve_as(int64_t itemsize, int is_unsigned, int64_t step, int64_t mode, int64_t *restrict picks,
                      const char *restrict from, int64_t n, int64_t limit) {
    int64_t outside = 0, offset = mode == FROM_END ? limit : 0;
    if (mode == CLIP)
        for (int64_t j = 0; j < n; j++) {
            int64_t i = load_integer(from + j * step, itemsize, is_unsigned);
            picks[j] = MIN(MAX(i, 0), limit - 1);
        }
    else if (mode == MIRROR)
        for (int64_t j = 0; j < n; j++) {
            int64_t i = load_integer(from + j * step, itemsize, is_unsigned);
            i = i < 0 ? -MAX(i, -INT64_MAX) : i;
            picks[j] = i < limit ? i : !limit ? -1 : MAX(2 * (limit - 1) - i, 0);
        }
    else
        for (int64_t j = 0; j < n; j++) {
            uint64_t i = (uint64_t)load_integer(from + j * step, itemsize, is_unsigned) + offset;
            outside |= picks[j] = i < (uint64_t)limit ? (int64_t)i : -1;
        }
    return outside < 0;
}

/* The rows that n valid positions of a line name, from t on; or -1. */
INLINE void resolve(Picks *k, int64_t *picks, int64_t line, int64_t t, int64_t n, int64_t limit) {
    int64_t step = k->index.step, itemsize = k->indices.itemsize;
    const char *from = line_of(&k->index, line) + t * step;
    int is_unsigned = k->indices.is_unsigned, plain = !is_unsigned && step == itemsize, refused;
    if (plain && itemsize == 8) refused = resolve_as(8, 0, 8, k->mode, picks, from, n, limit);
    else if (plain && itemsize == 4) refused = resolve_as(4, 0, 4, k->mode, picks, from, n, limit);
    else refused = resolve_as(itemsize, is_unsigned, step, k->mode, picks, from, n, limit);
    if (refused && k->mode != SKIP) k->refused = 1;
}

/* The call's result, or None if an index was refused. */
static PyObject *finish_picks(Call *call, const Picks *k) {
    release(call, 0);
    if (call->result && k->refused) Py_DECREF(call->result), call->result = Py_NewRef(Py_None);
    return finish(call);
}

typedef struct {
    Picks picks;
    Rows source;
    char *result;
    Writer writer;
    int64_t parts;
} Take;

INLINE void take_rows(int size, const Take *g, char *to, const char *from, const int64_t *picks, int64_t n) {
    static const char none[8];
    const Rows *s = &g->source;
    int64_t step = s->step;
    if (size)
        for (int64_t j = 0; j < n; j++) memcpy(to + j * size, picks[j] < 0 ? none : from + picks[j] * step, size);
    else if (s->bytes) copy_picked(&g->writer, s, to, from, picks, n);
}

/* Whether the indices of a group's lines follow one another evenly, as those of frames do. */
static int lines_follow(const Picks *k) {
    const Axes *outer = &k->index.outer;
    int last = outer->ndim - 1;
    return !k->target->mask && last >= 0 && outer->size[last] % k->target->per_group == 0 &&
           outer->stride[last] == k->target->width * k->index.step;
}

VECTORIZED static void take_tasks(void *job, int64_t first, int64_t end) {
    Take *g = job;
    const Plan *p = g->picks.target;
    const Rows *s = &g->source;
    int joins = first < end && g->parts == 1 && lines_follow(&g->picks);
    for (int64_t task = first, picks[PICKS]; task < end; task++) {
        Part part = part_of(task, g->parts, p->width);
        int64_t group = p->per_group == 1 ? part.line : part.line / p->per_group, valid = p->line[part.line].count;
        /* Short lines are taken as one, as long as all its valid positions come first. */
        while (joins && task + 1 < MIN(end, (group + 1) * p->per_group) &&
               (valid == part.end || !p->line[task + 1].count))
            valid += p->line[++task].count, part.end += p->width;
        const char *from = line_of(s, group);
        char *to = g->result + part.line * p->width * s->bytes;
        for (int64_t t = part.t, stop; t < part.end;) {
            stop = joins ? MIN(valid, t + PICKS) : stretch_end(p, part.line, t, MIN(part.end, t + PICKS), 1);
            resolve(&g->picks, picks, part.line, t, stop - t, g->picks.source->line[group].limit);
            BY_ROW_SIZE(s, take_rows, g, to + t * s->bytes, from, picks, stop - t)
            t = !joins ? stretch_end(p, part.line, stop, part.end, 0) : stop < valid ? stop : part.end;
            write_zeros(&g->writer, to + stop * s->bytes, (t - stop) * s->bytes);
        }
    }
}

static PyObject *take(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Take g;
    Array source, result;
    if (!begin(&call, args, given, 8) || !read_picks(&call, &g.picks, args + 1)) return finish(&call);
    const Plan *p = g.picks.target;
    Shape shape = p->shape;
    g.writer.zeroed = 1;
    if (read_padded(&call, &source, &g.source, g.picks.source, args[6], args[7]) &&
        append(&shape, &source.shape, g.picks.source->shape.ndim, source.shape.ndim) &&
        make_result(&call, &result, &source, &shape, &g.writer)) {
        g.result = result.data;
        run_lines(&call, take_tasks, &g, &g.parts, p->lines, p->width, p->lines * p->width * g.source.bytes);
    }
    return finish_picks(&call, &g.picks);
}
