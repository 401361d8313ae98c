/* Moves rows of bytes between plain CPU arrays. rfx/_kernels.pyi describes the arguments.
 *
 * A source is any strided buffer, read as [lines..., width, row...]. A result is C-contiguous. Nothing here trusts a
 * length, a mask or an index: each is read once, and checked against the buffer that it leads into.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

#include "_arrays.h"
#include "_threads.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PICKS 512 /* how many rows are worked out before they are copied */
#define AHEAD 8
#define GIL_BYTES (1 << 16) /* a smaller move is over sooner than the GIL changes hands */

/* Calls f with the row size as a constant where the row is one machine word, and with 0 otherwise. */
#define BY_ROW_SIZE(source, f, ...)                         \
    switch ((source)->row.ndim ? 0 : (source)->bytes) {     \
        case 1: f(1, __VA_ARGS__); break;                   \
        case 2: f(2, __VA_ARGS__); break;                   \
        case 4: f(4, __VA_ARGS__); break;                   \
        case 8: f(8, __VA_ARGS__); break;                   \
        default: f(0, __VA_ARGS__);                         \
    }

/* ---- Arguments ---- */

/* Whether the buffer is absent, or holds `count` integers of 32 or 64 bits. */
static int holds_ints(const Py_buffer *view, int64_t count) {
    return !view || ((view->itemsize == 4 || view->itemsize == 8) && view->len == product(count, view->itemsize));
}

INLINE int64_t load(const void *ints, int64_t itemsize, int64_t i) {
    int32_t narrow;
    int64_t wide;
    if (itemsize == 4) return memcpy(&narrow, (const char *)ints + 4 * i, 4), narrow;
    return memcpy(&wide, (const char *)ints + 8 * i, 8), wide;
}

/* ---- Strided sources ---- */

typedef struct {
    int ndim;
    int64_t shape[MAX_AXES], stride[MAX_AXES];
} Axes;

typedef struct {
    const char *data;
    Axes outer, row; /* row: those of a row's axes that lie outside its contiguous chunks */
    int64_t lines, width, step, bytes, chunk;
} Source;

static int64_t collect(Axes *axes, const Py_buffer *view, int first, int end) {
    int64_t count = 1;
    axes->ndim = 0;
    for (int i = first; i < end; i++) {
        count = product(count, view->shape[i]);
        if (view->shape[i] == 1) continue;
        axes->shape[axes->ndim] = view->shape[i];
        axes->stride[axes->ndim++] = view->strides[i];
    }
    return count;
}

static int describe(Source *s, const Py_buffer *view, int64_t axis) {
    if (!require(view && 0 <= axis && axis < view->ndim && view->ndim <= MAX_AXES, "no such axis in the source") ||
        !require(view->strides != NULL, "the source has no strides"))
        return 0;
    s->data = view->buf;
    s->lines = collect(&s->outer, view, 0, axis);
    s->width = view->shape[axis];
    s->step = view->strides[axis];
    s->bytes = product(collect(&s->row, view, axis + 1, view->ndim), view->itemsize);
    if (!require(s->lines >= 0 && s->bytes >= 0, "the source is too large")) return 0;
    s->chunk = view->itemsize;
    while (s->row.ndim && s->row.stride[s->row.ndim - 1] == s->chunk) s->chunk *= s->row.shape[--s->row.ndim];
    return 1;
}

INLINE const char *line_of(const Source *s, int64_t line) {
    int64_t offset = 0;
    for (int i = s->outer.ndim - 1; i > 0; i--) {
        offset += line % s->outer.shape[i] * s->outer.stride[i];
        line /= s->outer.shape[i];
    }
    return s->data + (s->outer.ndim ? offset + line * s->outer.stride[0] : 0);
}

INLINE void copy_spaced(int64_t size, char *to, const char *from, int64_t step, int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * step, size);
}

static void copy_chunks(int64_t size, char *to, const char *from, int64_t step, int64_t count) {
    if (step == size) memcpy(to, from, count * size);
    else if (size == 1) copy_spaced(1, to, from, step, count);
    else if (size == 2) copy_spaced(2, to, from, step, count);
    else if (size == 4) copy_spaced(4, to, from, step, count);
    else if (size == 8) copy_spaced(8, to, from, step, count);
    else copy_spaced(size, to, from, step, count);
}

static char *copy_strided_row(const Source *s, int axis, char *to, const char *from) {
    int64_t count = s->row.shape[axis], step = s->row.stride[axis];
    if (axis == s->row.ndim - 1) return copy_chunks(s->chunk, to, from, step, count), to + count * s->chunk;
    for (int64_t i = 0; i < count; i++) to = copy_strided_row(s, axis + 1, to, from + i * step);
    return to;
}

/* Copies rows [first, first + count) of a line. */
INLINE void copy_rows(const Source *s, char *to, const char *line, int64_t first, int64_t count) {
    if (count <= 0) return;
    if (!s->row.ndim) copy_chunks(s->bytes, to, line + first * s->step, s->step, count);
    else for (int64_t i = first; i < first + count; i++) to = copy_strided_row(s, 0, to, line + i * s->step);
}

/* Copies the rows of a line that `picks` names, or zeros for -1. The processor cannot foresee them, so it is told. */
static void copy_picked(const Source *s, char *to, const char *line, const int64_t *picks, int64_t count) {
    int64_t bytes = s->bytes, step = s->step, fetched = s->row.ndim ? 0 : MIN(bytes, 512);
    for (int64_t i = 0; i < count; i++, to += bytes) {
        if (i + AHEAD < count && picks[i + AHEAD] >= 0)
            for (int64_t at = 0; at < fetched; at += 64) __builtin_prefetch(line + picks[i + AHEAD] * step + at);
        if (picks[i] < 0) memset(to, 0, bytes);
        else if (s->row.ndim) copy_strided_row(s, 0, to, line + picks[i] * step);
        else memcpy(to, line + picks[i] * step, bytes);
    }
}

/* ---- Planning ---- */

/* Where a line's rows lie among the packed rows of its group, and how many they are. */
typedef struct {
    int64_t start, count;
} Run;

static int64_t count_true(const uint8_t *mask, int64_t n) {
    int64_t total = 0;
    for (int64_t i = 0; i < n;) {
        uint8_t part = 0; /* summing in bytes lets the compiler take a whole vector of them at a time */
        for (int64_t end = MIN(n, i + 240); i < end; i++) part += mask[i] != 0;
        total += part;
    }
    return total;
}

static int holds_plan(const Py_buffer *runs, const Py_buffer *totals, const Py_buffer *mask, int64_t width) {
    int ok = runs && totals && runs->len % sizeof(Run) == 0 && totals->len % 8 == 0 && width >= 0;
    ok = ok && ((uintptr_t)runs->buf | (uintptr_t)totals->buf) % 8 == 0;
    if (ok) {
        int64_t lines = runs->len / sizeof(Run), groups = totals->len / 8;
        ok = (groups ? lines % groups == 0 : lines == 0) && (!mask || mask->len == product(lines, width));
    }
    return require(ok, "the runs, the totals and the mask do not fit together");
}

static PyObject *plan(PyObject *module, PyObject *args) {
    PyObject *runs_, *totals_, *lengths_, *mask_;
    long long width;
    if (!PyArg_ParseTuple(args, "OOOOL", &runs_, &totals_, &lengths_, &mask_, &width)) return NULL;
    Buffers b;
    b.count = 0;
    Py_buffer *runs = hold(&b, runs_, PyBUF_CONTIG), *totals = hold(&b, totals_, PyBUF_CONTIG);
    Py_buffer *lengths = hold(&b, lengths_, PyBUF_CONTIG_RO), *mask = hold(&b, mask_, PyBUF_CONTIG_RO);
    if (!holds_plan(runs, totals, mask, width)) return finish(&b, 0);
    int64_t lines = runs->len / sizeof(Run), groups = totals->len / 8, largest = 0;
    if (!require(holds_ints(lengths, lines) && product(lines, width) >= 0, "one length per line is needed"))
        return finish(&b, 0);
    for (int64_t group = 0, line = 0; group < groups; group++) {
        int64_t total = 0;
        for (int64_t end = line + lines / groups; line < end; line++) {
            int64_t count = lengths ? load(lengths->buf, lengths->itemsize, line) : width;
            if (count < 0 || count > width) return finish(&b, -1);
            if (mask) count = count_true((uint8_t *)mask->buf + line * width, count);
            ((Run *)runs->buf)[line] = (Run){total, count};
            total += count;
        }
        ((int64_t *)totals->buf)[group] = total;
        largest = MAX(largest, total);
    }
    return finish(&b, largest);
}

/* ---- Packing and padding ---- */

typedef struct {
    Source source;
    char *result;
    const Run *runs;
    const int64_t *totals;
    const uint8_t *mask;
    const char *fill; /* one item, or NULL for zeros */
    int zeroed;       /* the result holds zeros already */
    int64_t per_group, width, extent, parts, itemsize;
    _Atomic int refused;
} Move;

/* The work of one task: positions [t, t_end) of a line, and its packed rows [k, k_end). */
typedef struct {
    int64_t line, t, t_end, k, k_end;
    const uint8_t *mask;
} Span;

INLINE int find_span(Move *m, int64_t task, Span *p) {
    p->line = m->parts == 1 ? task : task / m->parts;
    Run run = m->runs[p->line];
    if (run.start < 0 || run.count < 0 || run.count > m->width || run.start > m->extent - run.count) {
        m->refused = 1;
        return 0;
    }
    p->mask = m->mask ? m->mask + p->line * m->width : NULL;
    p->t = 0, p->t_end = m->width, p->k = run.start, p->k_end = run.start + run.count;
    if (m->parts > 1) {
        int64_t size = m->width / m->parts + 1;
        p->t = MIN(m->width, task % m->parts * size), p->t_end = MIN(m->width, p->t + size);
        p->k += MIN(run.count, p->mask ? count_true(p->mask, p->t) : p->t);
        int64_t n = p->t_end - p->t, count = p->mask ? count_true(p->mask + p->t, n) : n;
        p->k_end = p->k + MIN(p->k_end - p->k, count);
    }
    return 1;
}

static void fill_bytes(const Move *m, char *to, int64_t bytes) {
    if (bytes <= 0 || m->zeroed) return;
    if (!m->fill) {
        memset(to, 0, bytes);
        return;
    }
    memcpy(to, m->fill, m->itemsize);
    for (int64_t done = m->itemsize, n; done < bytes; done += n) {
        n = MIN(MIN(done, 1024 * m->itemsize), bytes - done);
        memcpy(to + done, to, n);
    }
}

INLINE void select_rows(int size, const Source *s, Span p, char *to, const char *from) {
    int64_t step = s->step;
    if (size) /* a mispredicted branch costs more than a word: store each one, and keep it by moving on */
        for (; p.t < p.t_end && p.k < p.k_end; p.t++) {
            int64_t keep = p.mask[p.t] != 0;
            memcpy(to + p.k * size, from + p.t * step, size);
            p.k += keep;
        }
    else
        while (p.t < p.t_end && p.k < p.k_end) {
            int64_t picks[PICKS], n = 0;
            for (int64_t most = MIN(PICKS, p.k_end - p.k); p.t < p.t_end && n < most; p.t++) {
                picks[n] = p.t;
                n += p.mask[p.t] != 0;
            }
            copy_picked(s, to + p.k * s->bytes, from, picks, n);
            p.k += n;
        }
}

static void pack_tasks(void *job, int64_t first, int64_t end) {
    Move *m = job;
    const Source *s = &m->source;
    for (int64_t task = first; task < end; task++) {
        Span p;
        if (!find_span(m, task, &p)) return;
        int64_t group = p.line / m->per_group;
        char *to = m->result + group * m->extent * s->bytes;
        if (p.mask) {
            BY_ROW_SIZE(s, select_rows, s, p, to, line_of(s, p.line))
        } else
            copy_rows(s, to + p.k * s->bytes, line_of(s, p.line), p.t, p.k_end - p.k);
        if (task + 1 == (group + 1) * m->per_group * m->parts) {
            int64_t total = m->totals[group];
            if (total < 0 || total > m->extent) m->refused = 1;
            else fill_bytes(m, to + total * s->bytes, (m->extent - total) * s->bytes);
        }
    }
}

/* The end of the stretch of equal mask entries that starts at t. */
INLINE int64_t stretch_end(const uint8_t *mask, int64_t t, int64_t end, int value) {
    while (t < end && (mask[t] != 0) == value) t++;
    return t;
}

INLINE void spread_rows(int size, const Move *m, Span *span, char *to, const char *from) {
    const Source *s = &m->source;
    Span p = *span;
    if (size) {
        int64_t step = s->step;
        uint64_t blank = 0;
        fill_bytes(m, (char *)&blank, size);
        for (uint64_t fill = blank; p.t < p.t_end && p.k < p.k_end; p.t++) {
            uint64_t word = 0, keep = p.mask[p.t] != 0;
            memcpy(&word, from + p.k * step, size);
            word = fill ^ ((word ^ fill) & -keep);
            memcpy(to + p.t * size, &word, size);
            p.k += keep;
        }
    } else
        while (p.k < p.k_end && p.t < p.t_end) {
            int64_t t = stretch_end(p.mask, p.t, p.t_end, 0);
            int64_t n = stretch_end(p.mask, t, t + MIN(p.t_end - t, p.k_end - p.k), 1) - t;
            fill_bytes(m, to + p.t * s->bytes, (t - p.t) * s->bytes);
            copy_rows(s, to + t * s->bytes, from, p.k, n);
            p.t = t + n, p.k += n;
        }
    span->t = p.t;
}

static void pad_tasks(void *job, int64_t first, int64_t end) {
    Move *m = job;
    const Source *s = &m->source;
    for (int64_t task = first; task < end; task++) {
        Span p;
        if (!find_span(m, task, &p)) return;
        const char *from = line_of(s, p.line / m->per_group);
        char *to = m->result + p.line * m->width * s->bytes;
        if (p.mask) {
            BY_ROW_SIZE(s, spread_rows, m, &p, to, from)
        } else {
            copy_rows(s, to + p.t * s->bytes, from, p.k, p.k_end - p.k);
            p.t += p.k_end - p.k;
        }
        fill_bytes(m, to + p.t * s->bytes, (p.t_end - p.t) * s->bytes);
    }
}

/* Into how many parts to cut each line, so that a few long lines still keep every thread busy. */
static int64_t parts_for(int threads, int64_t lines, int64_t width) {
    return threads == 1 || lines == 0 ? 1 : MAX(1, MIN(width, 8 * threads / lines));
}

static void run(Work work, void *job, int64_t tasks, int64_t threads, int64_t bytes) {
    PyThreadState *state = bytes >= GIL_BYTES ? PyEval_SaveThread() : NULL;
    share(work, job, tasks, threads, bytes);
    if (state) PyEval_RestoreThread(state);
}

static PyObject *move(PyObject *args, int packing) {
    PyObject *result_, *source_, *runs_, *totals_, *mask_, *fill_;
    long long axis, size, threads;
    if (!PyArg_ParseTuple(args, "OOLLOOOOL", &result_, &source_, &axis, &size, &runs_, &totals_, &mask_, &fill_,
                          &threads))
        return NULL;
    Buffers b;
    b.count = 0;
    Py_buffer *result = hold(&b, result_, PyBUF_CONTIG), *source = hold(&b, source_, PyBUF_STRIDES);
    Py_buffer *runs = hold(&b, runs_, PyBUF_CONTIG_RO), *totals = hold(&b, totals_, PyBUF_CONTIG_RO);
    Py_buffer *mask = hold(&b, mask_, PyBUF_CONTIG_RO);
    Py_buffer *fill = fill_ == Py_False ? NULL : hold(&b, fill_, PyBUF_CONTIG_RO);
    Move m;
    if (!describe(&m.source, source, axis)) return finish(&b, 0);
    m.width = packing ? m.source.width : size, m.extent = packing ? size : m.source.width;
    if (!holds_plan(runs, totals, mask, m.width)) return finish(&b, 0);
    int64_t lines = runs->len / sizeof(Run), groups = totals->len / 8;
    m.zeroed = fill_ == Py_False;
    int fits = result && m.source.lines == (packing ? lines : groups);
    fits = fits && (!fill || fill->len == source->itemsize);
    fits = fits && result->len == product(product(packing ? groups : lines, size), m.source.bytes);
    if (!require(fits, "the source, the result and the plan do not fit together") || !result->len)
        return finish(&b, 0);
    m.result = result->buf, m.runs = runs->buf, m.totals = totals->buf, m.refused = 0;
    m.mask = mask ? mask->buf : NULL, m.fill = fill ? fill->buf : NULL, m.itemsize = source->itemsize;
    m.per_group = lines / groups;
    m.parts = parts_for(useful_threads(threads, result->len), lines, m.width);
    if (lines) run(packing ? pack_tasks : pad_tasks, &m, lines * m.parts, threads, result->len);
    else fill_bytes(&m, m.result, result->len);
    require(!m.refused, "a run lies outside the packed rows");
    return finish(&b, 0);
}

static PyObject *pack(PyObject *module, PyObject *args) { return move(args, 1); }
static PyObject *pad(PyObject *module, PyObject *args) { return move(args, 0); }

/* ---- Gathering, and its gradient ---- */

enum { STRICT, CLIP, HOLES }; /* what an index outside its line means: an error, the nearest row, or a row of zeros */

static const char ZEROS[8];

typedef struct {
    Source source;
    char *result;
    const Py_buffer *index, *limits, *counts;
    int64_t per_line, parts, mode;
    _Atomic int refused;
} Take;

INLINE int64_t clip(int64_t i, int64_t last) {
    i &= ~(i >> 63); /* arithmetic, since a branch on random indices is mispredicted half of the time */
    return MIN(i, last);
}

INLINE void take_rows(int size, Take *g, char *to, const char *from, int64_t limit, int64_t j, int64_t end) {
    const Source *s = &g->source;
    const void *index = g->index->buf;
    int64_t step = s->step, itemsize = g->index->itemsize, mode = g->mode, outside = 0;
    if (size && mode == CLIP && limit > 0)
        for (; j < end; j++, to += size) memcpy(to, from + clip(load(index, itemsize, j), limit - 1) * step, size);
    for (int64_t picks[PICKS], n; (n = MIN(PICKS, end - j)) > 0; j += n, to += n * s->bytes) {
        for (int64_t k = 0; k < n; k++) {
            int64_t i = load(index, itemsize, j + k);
            picks[k] = mode == CLIP ? clip(i, limit - 1) : i | -(int64_t)((uint64_t)i >= (uint64_t)limit);
            outside |= picks[k];
        }
        if (size)
            for (int64_t k = 0; k < n; k++) memcpy(to + k * size, picks[k] < 0 ? ZEROS : from + picks[k] * step, size);
        else if (s->bytes)
            copy_picked(s, to, from, picks, n);
    }
    if (outside < 0 && mode == STRICT) g->refused = 1;
}

static void take_tasks(void *job, int64_t first, int64_t end) {
    Take *g = job;
    const Source *s = &g->source;
    int64_t size = g->per_line / g->parts + 1;
    for (int64_t task = first; task < end; task++) {
        int64_t line = task / g->parts, base = line * g->per_line;
        int64_t limit = g->limits ? load(g->limits->buf, g->limits->itemsize, line) : s->width;
        int64_t count = g->counts ? load(g->counts->buf, g->counts->itemsize, line) : g->per_line;
        if (limit < 0 || limit > s->width || count < 0 || count > g->per_line) {
            g->refused = 1;
            return;
        }
        int64_t j = MIN(g->per_line, task % g->parts * size), j_end = MIN(g->per_line, j + size);
        int64_t stop = MAX(j, MIN(j_end, count));
        BY_ROW_SIZE(s, take_rows, g, g->result + (base + j) * s->bytes, line_of(s, line), limit, base + j, base + stop)
        if (stop < j_end && s->bytes) memset(g->result + (base + stop) * s->bytes, 0, (j_end - stop) * s->bytes);
    }
}

static PyObject *take(PyObject *module, PyObject *args) {
    PyObject *result_, *source_, *index_, *limits_, *counts_;
    long long axis, mode, threads;
    if (!PyArg_ParseTuple(args, "OOLOOOLL", &result_, &source_, &axis, &index_, &limits_, &counts_, &mode, &threads))
        return NULL;
    Buffers b;
    b.count = 0;
    Py_buffer *result = hold(&b, result_, PyBUF_CONTIG), *source = hold(&b, source_, PyBUF_STRIDES);
    Take g;
    g.index = hold(&b, index_, PyBUF_CONTIG_RO);
    g.limits = hold(&b, limits_, PyBUF_CONTIG_RO), g.counts = hold(&b, counts_, PyBUF_CONTIG_RO);
    if (!describe(&g.source, source, axis) || !require(result && g.index && g.index->itemsize, "an array is missing"))
        return finish(&b, 0);
    int64_t lines = g.source.lines;
    g.per_line = lines ? g.index->len / g.index->itemsize / lines : 0;
    int fits = holds_ints(g.index, lines * g.per_line) && holds_ints(g.limits, lines) && holds_ints(g.counts, lines);
    fits = fits && result->len == product(lines * g.per_line, g.source.bytes);
    if (!require(fits, "the source, the result and the index do not fit together") || !g.per_line)
        return finish(&b, 0);
    g.result = result->buf, g.mode = mode;
    g.parts = parts_for(useful_threads(threads, result->len), lines, g.per_line);
    g.refused = 0;
    run(take_tasks, &g, lines * g.parts, threads, result->len);
    return finish(&b, -g.refused);
}

typedef struct {
    const Py_buffer *result, *source, *index;
    int64_t parts;
} Add;

#define ADD_ROW(type)                                                                         \
    for (int64_t c = 0; c < columns; c++)                                                     \
        ((type *)a->result->buf)[i * columns + c] += ((type *)a->source->buf)[j * columns + c]

/* Each task owns a range of the result's rows, so every sum is taken in one order, whatever the threads. */
static void add_tasks(void *job, int64_t first, int64_t end) {
    const Add *a = job;
    int64_t rows = a->result->shape[0], columns = a->result->shape[1], size = rows / a->parts + 1;
    int64_t low = first * size, high = MIN(rows, end * size);
    for (int64_t j = 0; j < a->source->shape[0]; j++) {
        int64_t i = load(a->index->buf, a->index->itemsize, j);
        if (i < low || i >= high) continue;
        if (a->result->itemsize == 4) ADD_ROW(float);
        else ADD_ROW(double);
    }
}

static PyObject *add(PyObject *module, PyObject *args) {
    PyObject *result_, *source_, *index_;
    long long threads;
    if (!PyArg_ParseTuple(args, "OOOL", &result_, &source_, &index_, &threads)) return NULL;
    Buffers b;
    b.count = 0;
    Py_buffer *result = hold(&b, result_, PyBUF_CONTIG), *source = hold(&b, source_, PyBUF_CONTIG_RO);
    Py_buffer *index = hold(&b, index_, PyBUF_CONTIG_RO);
    int fits = result && source && index && result->ndim == 2 && source->ndim == 2;
    fits = fits && result->shape[1] == source->shape[1] && holds_ints(index, source->shape[0]);
    fits = fits && result->itemsize == source->itemsize && (result->itemsize == 4 || result->itemsize == 8);
    fits = fits && ((uintptr_t)result->buf | (uintptr_t)source->buf) % result->itemsize == 0;
    if (require(fits, "the source, the result and the index do not fit together")) {
        Add a = {result, source, index, useful_threads(threads, source->len)};
        run(add_tasks, &a, a.parts, threads, source->len);
    }
    return finish(&b, 0);
}

static PyMethodDef methods[] = {
    {"plan", plan, METH_VARARGS, NULL}, {"pack", pack, METH_VARARGS, NULL}, {"pad", pad, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL}, {"add", add, METH_VARARGS, NULL},   {"empty", empty, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__kernels(void) {
    pthread_atfork(NULL, NULL, note_fork);
    table_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    return table_name ? PyModule_Create(&definition) : NULL;
}
