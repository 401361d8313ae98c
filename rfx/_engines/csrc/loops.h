/* The loops of arithmetic.h on values of the type T. F(name) gives each function a name for that type.
 *
 * They work on tiles: a few rows, side by side as one vector. So narrow rows fill the processor's lanes as wide ones
 * do, and floats of 16 bits are widened a tile at a time. A sum runs in T for a block of tiles, and then in double.
 */
#ifndef FOLDED
#define FOLDED 128 /* rows of at most this many columns share a tile */
#define BLOCK 64   /* tiles in a block */
#define EACH(n) for (int64_t i = 0; i < (n); i++)

/* One task's columns of one sequence. */
typedef struct {
    const Along *job;
    int64_t first, end; /* its lines */
    int64_t column, w, lanes, size, count; /* a tile has up to `lanes` rows of `w` columns, `size` values in all */
} Sequence;

INLINE char *first_row(const Sequence *s, const Floats *f, int64_t line) {
    const Plan *p = s->job->plan;
    char *row = s->job->packed ? line_of(&f->rows, line / p->per_group) + p->line[line].start * f->rows.step
                               : line_of(&f->rows, line);
    return row + s->column * f->across;
}

/* Runs the body on each tile: the k rows from row t of a line, which are n values. `at` are the lines of a and b. */
#define FOR_TILES(s, a, b, ...)                                                            \
    for (int64_t line = (s)->first; line < (s)->end; line++) {                             \
        int64_t rows = (s)->job->plan->line[line].count;                                   \
        if (!rows) continue;                                                               \
        char *at[2] = {first_row(s, a, line), first_row(s, b, line)};                      \
        for (int64_t t = 0; t < rows; t += (s)->lanes) {                                   \
            int64_t k = MIN((s)->lanes, rows - t), n = k * (s)->w;                         \
            char *in_a = at[0] + t * (a)->rows.step, *in_b = at[1] + t * (b)->rows.step;   \
            (void)in_a, (void)in_b;                                                        \
            __VA_ARGS__                                                                    \
        }                                                                                  \
    }

static void zero_rows(const Floats *f, char *to, int64_t rows, int64_t w) {
    if (rows > 0 && f->rows.step == w * f->itemsize) memset(to, 0, rows * f->rows.step);
    else EACH(rows) memset(to + i * f->rows.step, 0, w * f->itemsize);
}

/* Writes zeros to the padding that follows a sequence's lines. */
static void zero_padding(const Sequence *s) {
    const Along *j = s->job;
    const Plan *p = j->plan;
    const Floats *out = &j->out;
    for (int64_t line = s->first; line < s->end && !j->zeroed; line++) {
        if (j->packed && (line + 1) % p->per_group) continue;
        int64_t own = j->packed ? line / p->per_group : line, used = j->packed ? p->totals[own] : p->line[line].count;
        char *to = line_of(&out->rows, own) + used * out->rows.step + s->column * out->across;
        zero_rows(out, to, out->rows.width - used, s->w);
    }
}
#endif

/* ---- Tiles ---- */

INLINE void F(read_as)(int dtype, T *restrict to, const char *restrict from, int64_t stride, int64_t n) {
    uint16_t half;
    if (dtype <= FLOAT64) EACH(n) memcpy(to + i, from + i * stride, sizeof(T));
    else EACH(n) memcpy(&half, from + i * stride, 2), to[i] = widen(half, dtype);
}

VECTORIZED static void F(read_tile)(const Floats *f, T *to, const char *from, int64_t k, int64_t w) {
    int64_t stride = f->across;
    if (w == 1) w = k, k = 1, stride = f->rows.step;
    else if (f->rows.step == w * stride) w *= k, k = 1;
    for (int64_t row = 0; row < k; row++, to += w, from += f->rows.step) {
        if (!stride) {
            F(read_as)(f->dtype, to, from, 0, 1);
            T value = *to;
            EACH(w) to[i] = value;
        } else if (stride != f->itemsize) F(read_as)(f->dtype, to, from, stride, w);
        else if (f->dtype == BFLOAT16) F(read_as)(BFLOAT16, to, from, 2, w);
        else if (f->dtype == FLOAT16) F(read_as)(FLOAT16, to, from, 2, w);
        else memcpy(to, from, w * sizeof(T));
    }
}

INLINE void F(write_as)(int dtype, char *restrict to, const T *restrict from, int64_t n) {
    uint16_t half;
    EACH(n) half = narrow(from[i], dtype), memcpy(to + 2 * i, &half, 2);
}

VECTORIZED static void F(write_tile)(const Floats *f, char *to, const T *from, int64_t k, int64_t w) {
    if (f->rows.step == w * f->itemsize) w *= k, k = 1;
    for (int64_t row = 0; row < k; row++, from += w, to += f->rows.step) {
        if (f->dtype == BFLOAT16) F(write_as)(BFLOAT16, to, from, w);
        else if (f->dtype == FLOAT16) F(write_as)(FLOAT16, to, from, w);
        else if (w == 1) memcpy(to, from, sizeof(T));
        else memcpy(to, from, w * sizeof(T));
    }
}

/* Where a tile can be worked on: in the array itself if it is one vector there, and else in the buffer. */
INLINE T *F(place)(const Floats *f, char *at, int64_t k, int64_t w, T *buffer) {
    return f->direct && (k == 1 || f->rows.step == w * (int64_t)sizeof(T)) ? (T *)at : buffer;
}

INLINE T *F(load)(const Floats *f, char *at, int64_t k, int64_t w, T *buffer) {
    T *tile = F(place)(f, at, k, w, buffer);
    if (tile == buffer) F(read_tile)(f, buffer, at, k, w);
    return tile;
}

INLINE void F(store)(const Floats *f, char *at, int64_t k, int64_t w, const T *tile) {
    if ((const char *)tile != at) F(write_tile)(f, at, tile, k, w);
}

/* ---- Sums and extrema for each column ---- */

typedef struct {
    T part[TILE];
    double whole[TILE];
    int64_t tiles;
} F(Sum);

INLINE void F(start)(F(Sum) *sum, int64_t size) {
    EACH(size) sum->part[i] = 0, sum->whole[i] = 0;
    sum->tiles = 0;
}

INLINE void F(count_tile)(F(Sum) *sum, int64_t size) {
    if (++sum->tiles % BLOCK == 0) EACH(size) sum->whole[i] += sum->part[i], sum->part[i] = 0;
}

/* Leaves the sum of each of the w columns in `whole`. */
INLINE void F(close)(F(Sum) *sum, int64_t size, int64_t w) {
    EACH(size) sum->whole[i] += sum->part[i];
    for (int64_t half = size / 2; half >= w; half /= 2) EACH(half) sum->whole[i] += sum->whole[half + i];
}

/* Repeats a value for each column over all rows of a tile. */
INLINE void F(repeat)(const Sequence *s, T *values) {
    T first = *values;
    if (s->w == 1) EACH(s->size) values[i] = first;
    else for (int64_t done = s->w; done < s->size; done *= 2) memcpy(values + done, values, done * sizeof(T));
}

INLINE T F(better)(int largest, T best, T value) { return ((largest ? value > best : value < best) | (value != value)) ? value : best; }

INLINE void F(extremum)(int largest, const Sequence *s, T *restrict best, T *buffer) {
    const Floats *x = &s->job->x;
    EACH(s->size) best[i] = largest ? -INFINITY : INFINITY;
    FOR_TILES(s, x, x, {
        const T *restrict v = F(load)(x, in_a, k, s->w, buffer);
        EACH(n) best[i] = F(better)(largest, best[i], v[i]);
    })
    for (int64_t half = s->size / 2; half >= s->w; half /= 2) EACH(half) best[i] = F(better)(largest, best[i], best[half + i]);
}

/* Finds each column's `peak`, which is its maximum if that is finite and else 0, and the sum of exp(x - peak).
 * With `keeps`, those terms are left in the result. */
INLINE void F(sum_exp)(const Sequence *s, T *restrict peak, F(Sum) *sum, int keeps, T *buffer, T *other) {
    const Floats *x = &s->job->x, *out = keeps ? &s->job->out : x;
    F(extremum)(1, s, peak, buffer);
    EACH(s->w) peak[i] = peak[i] - peak[i] == 0 ? peak[i] : 0;
    F(repeat)(s, peak);
    F(start)(sum, s->size);
    FOR_TILES(s, x, out, {
        const T *restrict v = F(load)(x, in_a, k, s->w, buffer);
        T *restrict terms = keeps ? F(place)(out, in_b, k, s->w, other) : other;
        EACH(n) sum->part[i] += terms[i] = F(exp)(v[i] - peak[i]);
        if (keeps) F(store)(out, in_b, k, s->w, terms);
        F(count_tile)(sum, s->size);
    })
    F(close)(sum, s->size, s->w);
}

/* ---- Along sequences ---- */

/* Runs the body, which writes the n values `y` from the values `v` of x, on each tile of the result. */
#define WRITE_TILES(s, x, ...)                                   \
    FOR_TILES(s, x, out, {                                       \
        const T *restrict v = F(load)(x, in_a, k, s->w, buffer); \
        T *restrict y = F(place)(out, in_b, k, s->w, other);     \
        __VA_ARGS__;                                             \
        F(store)(out, in_b, k, s->w, y);                         \
    })

INLINE void F(reduce)(const Sequence *s, char *result) {
    const Floats *x = &s->job->x;
    int64_t mode = s->job->mode;
    T values[TILE], buffer[TILE], other[TILE];
    F(Sum) sum;
    if (mode == MAXIMUM) F(extremum)(1, s, values, buffer);
    else if (mode == MINIMUM) F(extremum)(0, s, values, buffer);
    else if (mode == LOGSUMEXP) {
        F(sum_exp)(s, values, &sum, 0, buffer, other);
        EACH(s->w) values[i] += log(sum.whole[i]);
    } else {
        F(start)(&sum, s->size);
        FOR_TILES(s, x, x, {
            const T *restrict v = F(load)(x, in_a, k, s->w, buffer);
            EACH(n) sum.part[i] += v[i];
            F(count_tile)(&sum, s->size);
        })
        F(close)(&sum, s->size, s->w);
        double count = mode == MEAN ? MAX(1, s->count) : 1;
        EACH(s->w) values[i] = sum.whole[i] / count;
    }
    F(write_tile)(&s->job->totals, result, values, 1, s->w);
}

/* The softmax or its logarithm; or with `gradient`, that of logsumexp, which is the softmax times it. */
INLINE void F(normalize)(const Sequence *s, const T *gradient) {
    const Floats *x = &s->job->x, *out = &s->job->out;
    int logs = s->job->mode == LOG_SOFTMAX, keeps = !logs && out->dtype <= FLOAT64;
    T peak[TILE], scale[TILE], buffer[TILE], other[TILE];
    F(Sum) sum;
    F(sum_exp)(s, peak, &sum, keeps, buffer, other);
    EACH(s->w) sum.whole[i] = sum.whole[i] == 0 ? 1 : sum.whole[i];
    if (logs) EACH(s->w) scale[i] = log(sum.whole[i]);
    else EACH(s->w) scale[i] = (gradient ? gradient[i] : 1) / sum.whole[i];
    F(repeat)(s, scale);
    if (logs) WRITE_TILES(s, x, EACH(n) y[i] = v[i] - peak[i] - scale[i])
    else if (!keeps) WRITE_TILES(s, x, EACH(n) y[i] = F(exp)(v[i] - peak[i]) * scale[i])
    else FOR_TILES(s, out, out, {
        T *restrict y = F(load)(out, in_a, k, s->w, buffer);
        EACH(n) y[i] *= scale[i];
        F(store)(out, in_a, k, s->w, y);
    })
}

INLINE void F(reduce_gradient)(const Sequence *s, char *given) {
    const Floats *x = &s->job->x, *out = &s->job->out;
    int64_t mode = s->job->mode;
    T gradient[TILE], best[TILE], buffer[TILE], other[TILE];
    F(read_tile)(&s->job->totals, gradient, given, 1, s->w);
    if (mode == LOGSUMEXP) return F(normalize)(s, gradient);
    if (mode <= MEAN) {
        if (mode == MEAN) EACH(s->w) gradient[i] /= MAX(1, s->count);
        F(repeat)(s, gradient);
        FOR_TILES(s, out, out, {
            T *restrict y = F(place)(out, in_a, k, s->w, gradient);
            if (y != gradient) memcpy(y, gradient, n * sizeof(T));
            F(store)(out, in_a, k, s->w, y);
        })
        return;
    }
    F(Sum) ties;
    if (mode == MAXIMUM) F(extremum)(1, s, best, buffer);
    else F(extremum)(0, s, best, buffer);
    F(repeat)(s, best);
    F(start)(&ties, s->size);
    FOR_TILES(s, x, x, {
        const T *restrict v = F(load)(x, in_a, k, s->w, buffer);
        EACH(n) ties.part[i] += ((v[i] == best[i]) | (v[i] != v[i])) ? 1 : 0;
        F(count_tile)(&ties, s->size);
    })
    F(close)(&ties, s->size, s->w);
    EACH(s->w) gradient[i] /= MAX(1, ties.whole[i]);
    F(repeat)(s, gradient);
    WRITE_TILES(s, x, EACH(n) { T share = gradient[i]; y[i] = ((v[i] == best[i]) | (v[i] != v[i])) ? share : 0; })
}

/* x holds the softmax, or its logarithm. */
INLINE void F(softmax_gradient)(const Sequence *s) {
    const Floats *x = &s->job->x, *given = &s->job->gradient, *out = &s->job->out;
    int logs = s->job->mode == LOG_SOFTMAX;
    T total[TILE], buffer[TILE], other[TILE], third[TILE];
    F(Sum) sum;
    F(start)(&sum, s->size);
    FOR_TILES(s, x, given, {
        const T *restrict g = F(load)(given, in_b, k, s->w, third);
        if (logs) EACH(n) sum.part[i] += g[i];
        else {
            const T *restrict v = F(load)(x, in_a, k, s->w, buffer);
            EACH(n) sum.part[i] += g[i] * v[i];
        }
        F(count_tile)(&sum, s->size);
    })
    F(close)(&sum, s->size, s->w);
    EACH(s->w) total[i] = sum.whole[i];
    F(repeat)(s, total);
    WRITE_TILES(s, x, {
        const T *restrict g = F(load)(given, first_row(s, given, line) + t * given->rows.step, k, s->w, third);
        if (logs) EACH(n) y[i] = g[i] - F(exp)(v[i]) * total[i];
        else EACH(n) y[i] = v[i] * (g[i] - total[i]);
    })
}

VECTORIZED static void F(along)(void *job, int64_t first, int64_t end) {
    const Along *j = job;
    const Plan *p = j->plan;
    for (int64_t task = first; task < end; task++) {
        int64_t number = j->blocks == 1 ? task : task / j->blocks, lines = j->packed ? 1 : p->per_group;
        Sequence s = {j, number * lines, (number + 1) * lines, (task - number * j->blocks) * j->block};
        s.w = MIN(j->block, j->columns - s.column), s.count = j->packed ? p->line[number].count : p->totals[number];
        /* The order of a sum depends on the sequence's own length and on nothing else, such as its padding. */
        for (s.lanes = 1; s.lanes * j->columns <= FOLDED && s.lanes * (s.lanes * s.w < 16 ? 1 : 8) < s.count;) s.lanes *= 2;
        s.size = s.lanes * s.w;
        if (j->mode >= SOFTMAX) j->backward ? F(softmax_gradient)(&s) : F(normalize)(&s, NULL);
        else {
            char *row = line_of(&j->totals.rows, number) + s.column * j->totals.across;
            j->backward ? F(reduce_gradient)(&s, row) : F(reduce)(&s, row);
        }
        if (j->mode >= SOFTMAX || j->backward) zero_padding(&s);
    }
}

/* ---- Pointwise ---- */

INLINE void F(compute)(const Pointwise *j, T *restrict y, const T *restrict a, const T *restrict b, int64_t n) {
    T low = j->low, high = j->high;
    switch (j->op) {
        case PLUS: EACH(n) y[i] = a[i] + b[i]; break;
        case MINUS: EACH(n) y[i] = a[i] - b[i]; break;
        case TIMES: EACH(n) y[i] = a[i] * b[i]; break;
        case OVER: EACH(n) y[i] = a[i] / b[i]; break;
        case CLAMP: EACH(n) { T v = a[i] < low ? low : a[i]; y[i] = v > high ? high : v; } break;
        default: EACH(n) { T g = b[i]; y[i] = ((a[i] < low) | (a[i] > high)) ? 0 : g; }
    }
}

VECTORIZED static void F(pointwise)(void *job, int64_t first, int64_t end) {
    const Pointwise *j = job;
    const Plan *p = j->plan;
    const Floats *a = &j->a, *b = &j->b, *out = &j->out;
    T buffers[3][TILE];
    int64_t bytes = out->rows.bytes, lanes = MAX(1, TILE / j->columns);
    if (j->columns >= 32 && a->direct && b->direct && (a->rows.step != bytes || b->rows.step != bytes))
        lanes = 1; /* a broadcast row is used where it lies */
    for (int64_t task = first; task < end; task++) {
        Part part = part_of(task, j->parts, p->width);
        char *line_a = line_of(&a->rows, part.line), *line_b = line_of(&b->rows, part.line);
        char *to = out->rows.data + part.line * p->width * bytes;
        for (int64_t t = part.t, stop; t < part.end;) {
            for (stop = stretch_end(p, part.line, t, part.end, 1); t < stop; t += lanes)
                for (int64_t column = 0, k = MIN(lanes, stop - t); column < j->columns; column += TILE) {
                    int64_t w = MIN(TILE, j->columns - column);
                    char *at = to + t * bytes + column * out->across;
                    T *y = F(place)(out, at, k, w, buffers[2]);
                    F(compute)(j, y, F(load)(a, line_a + t * a->rows.step + column * a->across, k, w, buffers[0]),
                               F(load)(b, line_b + t * b->rows.step + column * b->across, k, w, buffers[1]), k * w);
                    F(store)(out, at, k, w, y);
                }
            t = stretch_end(p, part.line, stop, part.end, 0);
            if (!j->zeroed) memset(to + stop * bytes, 0, (t - stop) * bytes);
        }
    }
}

/* ---- Adding by an index ---- */

/* Writes the sum of a list of rows, each of which names the next. */
INLINE void F(add_list)(const Add *j, char *to, char *const *rows, const int64_t *next, int64_t head) {
    const Floats *source = &j->source;
    T buffer[TILE];
    F(Sum) sum;
    if (!next[head] && source->across == source->itemsize) return (void)memcpy(to, rows[head], j->out.rows.bytes);
    for (int64_t column = 0; column < j->columns; column += TILE) {
        int64_t w = MIN(TILE, j->columns - column);
        F(start)(&sum, w);
        for (int64_t entry = head; entry; entry = next[entry]) {
            const T *restrict v = F(load)(source, rows[entry] + column * source->across, 1, w, buffer);
            EACH(w) sum.part[i] += v[i];
            F(count_tile)(&sum, w);
        }
        EACH(w) buffer[i] = sum.whole[i] + sum.part[i];
        F(write_tile)(&j->out, to + column * j->out.across, buffer, 1, w);
    }
}

/* A task owns some rows of one line of the result. It links the rows that go to each into a list, and then sums each
 * list: so a sum is taken in one order whatever the threads, and in blocks however long it is. */
VECTORIZED static void F(add)(void *job, int64_t first, int64_t end) {
    Add *j = job;
    const Plan *into = j->picks.source, *from = j->picks.target;
    int64_t bytes = j->out.rows.bytes, room = from->largest + 1; /* entry 0 ends a list */
    int64_t *picks = calloc(3 * room + into->width, 8), *next = picks ? picks + room : NULL;
    if (!picks) return (void)(j->starved = 1);
    char **rows = (char **)(next + room);
    int64_t *heads = next + 2 * room;
    for (int64_t task = first; task < end; task++) {
        Part part = part_of(task, j->parts, into->width);
        char *to = j->out.rows.data + part.line * into->width * bytes;
        int64_t count = 1;
        for (int64_t line = part.line * from->per_group; line < (part.line + 1) * from->per_group; line++)
            for (int64_t t = 0, stop; t < from->width; t = stretch_end(from, line, stop, from->width, 0)) {
                stop = stretch_end(from, line, t, from->width, 1);
                resolve(&j->picks, picks + count, line, t, stop - t, into->line[part.line].limit);
                for (char *row = line_of(&j->source.rows, line); t < stop; t++) rows[count++] = row + t * j->source.rows.step;
            }
        for (int64_t entry = count - 1; entry; entry--)
            if (part.t <= picks[entry] && picks[entry] < part.end)
                next[entry] = heads[picks[entry]], heads[picks[entry]] = entry;
        if (!j->zeroed) memset(to + part.t * bytes, 0, (part.end - part.t) * bytes);
        for (int64_t entry = 1; entry < count; entry++)
            if (part.t <= picks[entry] && picks[entry] < part.end && heads[picks[entry]] == entry)
                F(add_list)(j, to + picks[entry] * bytes, rows, next, entry), heads[picks[entry]] = 0;
    }
    free(picks);
}

#undef WRITE_TILES
