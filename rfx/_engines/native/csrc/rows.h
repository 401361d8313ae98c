/* An array of any strides, read as [lines..., width, row...], and the copying and filling of its rows. */

#define PICKS 512 /* how many rows are worked out before they are copied */
#define AHEAD 8
#define GIL_BYTES (1 << 16) /* a smaller call is over sooner than the GIL changes hands */

/* Calls f with the row size as a constant where the row is one machine word, and with 0 otherwise. */
#define BY_ROW_SIZE(rows, f, ...)                     \
    switch ((rows)->row.ndim ? 0 : (rows)->bytes) {   \
        case 1: f(1, __VA_ARGS__); break;             \
        case 2: f(2, __VA_ARGS__); break;             \
        case 4: f(4, __VA_ARGS__); break;             \
        case 8: f(8, __VA_ARGS__); break;             \
        default: f(0, __VA_ARGS__);                   \
    }

typedef struct {
    int ndim;
    int64_t size[MAX_AXES], stride[MAX_AXES];
} Axes;

typedef struct {
    char *data;
    Axes outer, row; /* row: those of a row's axes that lie outside its contiguous chunks */
    int64_t lines, width, step, bytes, chunk;
} Rows;

/* The axes [first, end), as few as their strides allow. Returns the number of their positions. */
static int64_t collect(Axes *axes, const Array *a, int first, int end) {
    int n = 0;
    int64_t count = volume(&a->shape, first, end);
    for (int i = first; i < end && count > 0; i++) {
        int64_t size = a->shape.size[i], stride = a->stride[i];
        if (size == 1) continue;
        if (n && axes->stride[n - 1] == size * stride) size *= axes->size[--n];
        axes->size[n] = size, axes->stride[n++] = stride;
    }
    axes->ndim = n;
    return count;
}

/* The first `outer` axes are the lines. With `widthless`, each line is one row, and there is no axis for the width. */
static int as_rows(Rows *r, const Array *a, int outer, int widthless) {
    if (!require(0 <= outer && outer + !widthless <= a->shape.ndim, "an array has too few axes")) return 0;
    r->data = a->data;
    r->lines = collect(&r->outer, a, 0, outer);
    r->width = widthless ? 1 : a->shape.size[outer], r->step = widthless ? 0 : a->stride[outer];
    r->bytes = product(collect(&r->row, a, outer + !widthless, a->shape.ndim), a->itemsize);
    r->chunk = a->itemsize;
    if (r->row.ndim && r->row.stride[r->row.ndim - 1] == r->chunk) r->chunk *= r->row.size[--r->row.ndim];
    return require(product(product(r->lines, r->width), r->bytes) >= 0, "an array is too large");
}

INLINE char *line_of(const Rows *r, int64_t line) {
    int64_t offset = 0;
    for (int i = r->outer.ndim - 1; i > 0; i--) {
        offset += line % r->outer.size[i] * r->outer.stride[i];
        line /= r->outer.size[i];
    }
    return r->data + (r->outer.ndim ? offset + line * r->outer.stride[0] : 0);
}

/* ---- Copying ---- */

INLINE void copy_spaced(int64_t size, char *to, const char *from, int64_t step, int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * step, size);
}

static void copy_chunks(const Writer *w, int64_t size, char *to, const char *from, int64_t step, int64_t count) {
    if (step == size) write_bytes(w, to, from, count * size);
    else if (size == 1) copy_spaced(1, to, from, step, count);
    else if (size == 2) copy_spaced(2, to, from, step, count);
    else if (size == 4) copy_spaced(4, to, from, step, count);
    else if (size == 8) copy_spaced(8, to, from, step, count);
    else if (step < 0 && w->streams) /* the processor foresees reads that go forward */
        for (int64_t i = count - 1; i >= 0; i--) write_bytes(w, to + i * size, from + i * step, size);
    else for (int64_t i = 0; i < count; i++) write_bytes(w, to + i * size, from + i * step, size);
}

static char *copy_strided_row(const Writer *w, const Rows *r, int axis, char *to, const char *from) {
    int64_t count = r->row.size[axis], step = r->row.stride[axis];
    if (axis == r->row.ndim - 1) return copy_chunks(w, r->chunk, to, from, step, count), to + count * r->chunk;
    for (int64_t i = 0; i < count; i++) to = copy_strided_row(w, r, axis + 1, to, from + i * step);
    return to;
}

/* Copies `count` rows of a line, from row `first` on, in the direction 1 or -1. */
INLINE void copy_rows(const Writer *w, const Rows *r, char *to, const char *line, int64_t first, int64_t count,
                      int direction) {
    if (count <= 0) return;
    if (!r->row.ndim) copy_chunks(w, r->bytes, to, line + first * r->step, direction * r->step, count);
    else
        for (int64_t i = 0; i < count; i++)
            to = copy_strided_row(w, r, 0, to, line + (first + direction * i) * r->step);
}

/* Copies the rows of a line that `picks` names, or zeros for -1. Neighbours are copied as one run. The
 * processor cannot foresee the others, so it is told. */
static void copy_picked(const Writer *writer, const Rows *r, char *to, const char *line, const int64_t *picks,
                        int64_t count) {
    const Writer own = *writer, *w = &own; /* which no store can change, so it stays in registers */
    int64_t bytes = r->bytes, step = r->step, fetched = r->row.ndim ? 0 : MIN(bytes, 512);
    int64_t most = step == bytes && !r->row.ndim ? count : 1;
    for (int64_t i = 0, run; i < count; i += run, to += run * bytes) {
        for (run = 1; run < most && i + run < count && picks[i] >= 0 && picks[i + run] == picks[i] + run;) run++;
        if (run == 1 && i + AHEAD < count && picks[i + AHEAD] >= 0)
            for (int64_t at = 0; at < fetched; at += 64) PREFETCH(line + picks[i + AHEAD] * step + at);
        if (picks[i] < 0) write_zeros(w, to, bytes);
        else if (r->row.ndim) copy_strided_row(writer, r, 0, to, line + picks[i] * step);
        else write_bytes(w, to, line + picks[i] * step, run * bytes);
    }
}

/* ---- Filling ---- */

typedef struct {
    const char *item; /* NULL for zeros */
    int64_t itemsize;
    Writer writer;
} Fill;

static int read_fill(Fill *fill, PyObject *object, int64_t itemsize) {
    *fill = (Fill){NULL, itemsize, {.zeroed = object == Py_None}};
    if (object == Py_None) return 1;
    fill->item = PyBytes_AsString(object);
    return fill->item && require(PyBytes_Size(object) == itemsize, "the fill is not one item");
}

static void fill_bytes(const Fill *fill, char *to, int64_t bytes) {
    if (!fill->item || bytes <= 0) {
        write_zeros(&fill->writer, to, bytes);
        return;
    }
    memcpy(to, fill->item, fill->itemsize);
    for (int64_t done = fill->itemsize, n; done < bytes; done += n) {
        n = MIN(MIN(done, 1024 * fill->itemsize), bytes - done);
        memcpy(to + done, to, n);
    }
}

/* ---- Running ---- */

/* The count as `share` takes it. For a small call, asking the framework is not worth the time. */
static int64_t threads_for(Call *call, int64_t bytes) {
    int64_t threads = 1;
    PyObject *answer = bytes < 2 * BYTES_PER_THREAD ? NULL : PyObject_CallMethod(call->engine, "threads", NULL);
    if (answer) integer(answer, &threads), Py_DECREF(answer);
    return threads;
}

/* Into how many parts to cut each line, so that a few long lines still keep every thread busy. */
static int64_t parts_for(int64_t threads, int64_t bytes, int64_t lines, int64_t width) {
    int count = useful_threads(threads, bytes);
    return count == 1 || lines == 0 ? 1 : MAX(1, MIN(width, 8 * count / lines));
}

/* A task's line, and its positions [t, end) in it. */
typedef struct {
    int64_t line, t, end;
} Part;

INLINE Part part_of(int64_t task, int64_t parts, int64_t width) {
    if (parts == 1) return (Part){task, 0, width};
    int64_t size = width / parts + 1, t = MIN(width, task % parts * size);
    return (Part){task / parts, t, MIN(width, t + size)};
}

static void run(Work work, void *job, int64_t tasks, int64_t threads, int64_t bytes) {
    if (PyErr_Occurred()) return;
    PyThreadState *state = bytes >= GIL_BYTES ? PyEval_SaveThread() : NULL;
    share(work, job, tasks, threads, bytes);
    if (state) PyEval_RestoreThread(state);
}

/* Runs `work` on all parts of all lines, which are `bytes` in all. `parts` is where the job expects their number. */
static void run_lines(Call *call, Work work, void *job, int64_t *parts, int64_t lines, int64_t width, int64_t bytes) {
    int64_t threads = threads_for(call, bytes);
    *parts = parts_for(threads, bytes, lines, width);
    run(work, job, lines * *parts, threads, bytes);
}
