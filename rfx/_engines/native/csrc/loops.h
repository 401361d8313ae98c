/* The loops of arithmetic.h on values of the type T. F(name) gives each function a name for that type.
 *
 * They work on tiles: a few rows, side by side as one vector. So narrow rows fill the processor's lanes as wide ones
 * do, and floats of 16 bits are widened a tile at a time. A sum runs in T for a block of tiles, and then in double.
 */
#ifndef FOLDED
#define FOLDED 256 /* rows of at most this many columns share a tile */
#define BLOCK 64   /* tiles in a block */
#define LANES 16
#define EACH(n) for (int64_t i = 0; i < (n); i++)
#define EACH_LANE(n) NOT_UNROLLED EACH(n) /* unrolled, it would not be vectorized */
#define COLUMNS EACH(one ? 1 : s->w)
#define OWN(values) values[one ? 0 : i] /* what belongs to the column of a tile's value i */
#define log_float logf
#define log_double log
#define MOST_float INT32_MAX
#define MOST_double INT64_MAX
typedef int32_t Bits_float;
typedef int64_t Bits_double;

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

/* FOR_TILES for a reduction. Most tiles come four at a time, as `a` to `d`, one from each quarter of their line: so
 * fewer partial results are stored, and more reads are under way at once. The others come alone, as `a`. */
#define FOLD_TILES(s, x, four, alone)                                                                            \
    for (int64_t line = (s)->first; line < (s)->end; line++) {                                                   \
        int64_t rows = (s)->job->plan->line[line].count, step = (x)->rows.step;                                  \
        if (!rows) continue;                                                                                     \
        T buffers[4][TILE];                                                                                      \
        char *at = first_row(s, x, line);                                                                        \
        int64_t quarter = one ? 0 : rows / 4 & -(s)->lanes;                                                      \
        for (int64_t t = 0, n = (s)->size; t < quarter; t += (s)->lanes) {                                       \
            const T *restrict a = F(load)(x, at + t * step, (s)->lanes, (s)->w, buffers[0]);                     \
            const T *restrict b = F(load)(x, at + (t + quarter) * step, (s)->lanes, (s)->w, buffers[1]);         \
            const T *restrict c = F(load)(x, at + (t + 2 * quarter) * step, (s)->lanes, (s)->w, buffers[2]);     \
            const T *restrict d = F(load)(x, at + (t + 3 * quarter) * step, (s)->lanes, (s)->w, buffers[3]);     \
            four;                                                                                                \
        }                                                                                                        \
        for (int64_t t = 4 * quarter; t < rows; t += (s)->lanes) {                                               \
            int64_t k = MIN((s)->lanes, rows - t), n = k * (s)->w;                                               \
            const T *restrict a = F(load)(x, at + t * step, k, (s)->w, buffers[0]);                              \
            alone;                                                                                               \
        }                                                                                                        \
    }

enum { VALUES, DISTANCES, SQUARES }; /* what is summed: the values, less the first, or the squares around the mean */

static void zero_rows(const Floats *f, char *to, int64_t rows, int64_t w) {
    if (rows > 0 && f->rows.step == w * f->itemsize) write_zeros(&f->writer, to, rows * f->rows.step);
    else EACH(rows) write_zeros(&f->writer, to + i * f->rows.step, w * f->itemsize);
}

/* Writes zeros to the padding that follows a sequence's lines. */
static void zero_padding(const Sequence *s) {
    const Along *j = s->job;
    const Plan *p = j->plan;
    const Floats *out = &j->out;
    for (int64_t line = s->first; line < s->end && !out->writer.zeroed; line++) {
        if (j->packed && (line + 1) % p->per_group) continue;
        int64_t own = j->packed ? line / p->per_group : line, used = j->packed ? p->totals[own] : p->line[line].count;
        char *to = line_of(&out->rows, own) + used * out->rows.step + s->column * out->across;
        zero_rows(out, to, out->rows.width - used, s->w);
    }
}
#define CLONED_float VECTORIZED
#define CLONED_double
#define CLONED F(CLONED)
#define CLONED_WIDELY_float VECTORIZED_WIDELY
#define CLONED_WIDELY_double
#define CLONED_WIDELY F(CLONED_WIDELY)
#endif

/* ---- Tiles ---- */

INLINE void F(read_as)(int dtype, T *restrict to, const char *restrict from, int64_t stride, int64_t n) {
    uint16_t half;
    if (dtype <= FLOAT64) EACH(n) memcpy(to + i, from + i * stride, sizeof(T));
    else EACH(n) memcpy(&half, from + i * stride, 2), to[i] = widen(half, dtype);
}

CLONED_WIDELY static void F(read_tile)(const Floats *f, T *to, const char *from, int64_t k, int64_t w) {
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

CLONED_WIDELY static void F(write_tile)(const Floats *f, char *to, const T *from, int64_t k, int64_t w) {
    if (f->rows.step == w * f->itemsize) w *= k, k = 1;
    for (int64_t row = 0; row < k; row++, from += w, to += f->rows.step) {
        if (f->dtype == BFLOAT16) F(write_as)(BFLOAT16, to, from, w);
        else if (f->dtype == FLOAT16) F(write_as)(FLOAT16, to, from, w);
        else if (w == 1) memcpy(to, from, sizeof(T));
        else write_bytes(&f->writer, to, (const char *)from, w * sizeof(T));
    }
}

/* Where a tile can be worked on: in the array itself if it is one vector there, and else in the buffer. */
INLINE T *F(place)(const Floats *f, char *at, int64_t k, int64_t w, T *buffer) {
    return f->direct && (k == 1 || f->rows.step == w * (int64_t)sizeof(T)) ? (T *)at : buffer;
}

/* The same for a tile of a result. One that streams does so from the buffer. */
INLINE T *F(target)(const Floats *f, char *at, int64_t k, int64_t w, T *buffer) {
    return f->writer.streams ? buffer : F(place)(f, at, k, w, buffer);
}

INLINE T *F(load)(const Floats *f, char *at, int64_t k, int64_t w, T *buffer) {
    T *tile = F(place)(f, at, k, w, buffer);
    if (tile == buffer) F(read_tile)(f, buffer, at, k, w);
    return tile;
}

INLINE void F(store)(const Floats *f, char *at, int64_t k, int64_t w, const T *tile) {
    if ((const char *)tile != at) F(write_tile)(f, at, tile, k, w);
}

/* exp(v - peak), where the peak is one number or one for each value. */
CLONED_WIDELY static void F(exponentials)(T *restrict y, const T *restrict v, const T *restrict peak, int one,
                                          int64_t n) {
    if (one) EACH(n) y[i] = F(exp)(v[i] - *peak);
    else EACH(n) y[i] = F(exp)(v[i] - peak[i]);
}

/* ---- Sums and extrema for each column ----
 *
 * `one` is a constant that says whether a row is a single value. Then a tile is a long run of them, folded into
 * a few lanes, and what belongs to the column is one number. Otherwise each of a tile's values has its own lane.
 */

typedef struct {
    T part[TILE];
    double whole[TILE];
    int64_t tiles;
} F(Sum);

INLINE void F(start)(int one, F(Sum) *sum, int64_t size) {
    if (one) sum->whole[0] = 0;
    else EACH(size) sum->part[i] = 0, sum->whole[i] = 0;
    sum->tiles = 0;
}

INLINE void F(add_tile)(int one, F(Sum) *sum, const T *restrict v, int64_t n, int64_t size) {
    if (one) {
        T lanes[LANES] = {0}, rest = 0;
        int64_t done = 0;
        for (; done + LANES <= n; done += LANES) EACH_LANE(LANES) lanes[i] += v[done + i];
        for (; done < n; done++) rest += v[done];
        EACH_LANE(LANES / 2) lanes[i] += lanes[LANES / 2 + i];
        EACH_LANE(LANES / 4) lanes[i] += lanes[LANES / 4 + i];
        sum->whole[0] += (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]) + rest;
        return;
    }
    EACH(n) sum->part[i] += v[i];
    if (++sum->tiles % BLOCK == 0) EACH(size) sum->whole[i] += sum->part[i], sum->part[i] = 0;
}

/* Leaves the sum of each of the w columns in `whole`. */
INLINE void F(close)(int one, F(Sum) *sum, int64_t size, int64_t w) {
    if (one) return;
    EACH(size) sum->whole[i] += sum->part[i];
    for (int64_t half = size / 2; half >= w; half /= 2) EACH(half) sum->whole[i] += sum->whole[half + i];
}

/* Repeats a value for each column over all rows of a tile. */
INLINE void F(repeat)(int one, const Sequence *s, T *values) {
    if (!one) for (int64_t done = s->w; done < s->size; done *= 2) memcpy(values + done, values, done * sizeof(T));
}

INLINE T F(term)(int one, int kind, T value, const T *restrict first, const T *restrict centre, int64_t i) {
    T distance = kind == VALUES ? value : kind == DISTANCES ? value - OWN(first) : value - OWN(first) - OWN(centre);
    return kind == SQUARES ? distance * distance : distance;
}

/* Sums the terms of one kind of each column of x. */
INLINE void F(total)(int one, int kind, const Sequence *s, F(Sum) *sum, const T *restrict first,
                     const T *restrict centre) {
#define TERM(v) F(term)(one, kind, v[i], first, centre, i)
    F(start)(one, sum, s->size);
    FOLD_TILES(s, &s->job->x, {
        EACH(n) sum->part[i] += (TERM(a) + TERM(b)) + (TERM(c) + TERM(d));
        F(add_tile)(one, sum, NULL, 0, s->size);
    }, {
        if (kind != VALUES) EACH(n) buffers[1][i] = TERM(a);
        F(add_tile)(one, sum, kind == VALUES ? a : buffers[1], n, s->size);
    })
    F(close)(one, sum, s->size, s->w);
#undef TERM
}

/* NaN wins if it `counts`. If not, this is one instruction. */
INLINE T F(larger)(int counts, T best, T value) {
    return ((value > best) | (counts & (value != value))) ? value : best;
}

/* The same of n values in a row. A compiler takes the maximum of integers in vectors, but not that of floats. So the
 * bits serve, with those of a negative value flipped: then a NaN lies beyond one of the infinities. */
INLINE T F(largest)(T best, const T *restrict v, T sign, int64_t n) {
#define FLIPPED(bits) ((bits) < 0 ? (bits) ^ F(MOST) : (bits))
    F(Bits) low = F(MOST), high = -F(MOST) - 1, bits;
    EACH(n) memcpy(&bits, v + i, sizeof(T)), bits = FLIPPED(bits), low = MIN(low, bits), high = MAX(high, bits);
    T least, most;
    low = FLIPPED(low), high = FLIPPED(high);
    memcpy(&least, &low, sizeof(T)), memcpy(&most, &high, sizeof(T));
    return F(larger)(1, F(larger)(1, best, sign * least), sign * most);
#undef FLIPPED
}

/* The largest of sign * x. */
INLINE void F(maximum)(int one, int nan_counts, const Sequence *s, T sign, T *restrict best) {
#define LARGER(best, value) F(larger)(nan_counts, best, value)
    EACH(one ? 1 : s->size) best[i] = -INFINITY;
    FOLD_TILES(s, &s->job->x, {
        EACH(n) best[i] = LARGER(LARGER(LARGER(LARGER(best[i], sign * a[i]), sign * b[i]), sign * c[i]), sign * d[i]);
    }, {
        if (one) *best = F(largest)(*best, a, sign, n);
        else EACH(n) best[i] = LARGER(best[i], sign * a[i]);
    })
    for (int64_t half = s->size / 2; !one && half >= s->w; half /= 2)
        EACH(half) best[i] = LARGER(best[i], best[half + i]);
#undef LARGER
}

/* Finds each column's `peak`, which is its maximum if that is finite and else 0, and the sum of exp(x - peak).
 * With `keeps`, those terms are left in the result. */
INLINE void F(sum_exp)(int one, const Sequence *s, T *restrict peak, F(Sum) *sum, int keeps, T *buffer, T *other) {
    const Floats *x = &s->job->x, *out = keeps ? &s->job->out : x;
    F(maximum)(one, 0, s, 1, peak); /* a NaN spoils the sum anyway */
    COLUMNS peak[i] = peak[i] - peak[i] == 0 ? peak[i] : 0;
    F(repeat)(one, s, peak);
    F(start)(one, sum, s->size);
    FOR_TILES(s, x, out, {
        T *terms = keeps ? F(place)(out, in_b, k, s->w, other) : other;
        F(exponentials)(terms, F(load)(x, in_a, k, s->w, buffer), peak, one, n);
        F(add_tile)(one, sum, terms, n, s->size);
        if (keeps) F(store)(out, in_b, k, s->w, terms);
    })
    F(close)(one, sum, s->size, s->w);
}

/* ---- Along sequences ---- */

/* Runs the body, which writes the n values `y` from the values `v` of x, on each tile of the result. */
#define WRITE_TILES(s, x, ...)                                   \
    FOR_TILES(s, x, out, {                                       \
        const T *restrict v = F(load)(x, in_a, k, s->w, buffer); \
        T *restrict y = F(target)(out, in_b, k, s->w, other);    \
        __VA_ARGS__;                                             \
        F(store)(out, in_b, k, s->w, y);                         \
    })

/* The sequence is not empty. */
INLINE void F(read_first)(const Sequence *s, T *first) {
    int64_t start = s->first;
    while (!s->job->plan->line[start].count) start++;
    F(read_tile)(&s->job->x, first, first_row(s, &s->job->x, start), 1, s->w);
}

/* Finds each column's mean as its `first` value and the `centre` of the distances from that, so that no digit of the
 * spread is lost to a large mean. The sequence is not empty. */
CLONED_WIDELY static void F(centre)(int one, const Sequence *s, T *restrict first, T *restrict centre, F(Sum) *sum) {
    F(read_first)(s, first);
    F(repeat)(one, s, first);
    if (one) F(total)(1, DISTANCES, s, sum, first, NULL);
    else F(total)(0, DISTANCES, s, sum, first, NULL);
    COLUMNS centre[i] = sum->whole[i] / s->count;
    F(repeat)(one, s, centre);
}

INLINE int F(near)(T mean, T first) { return (mean != first) & (fabs(mean - first) * 65536 < fabs(first)); }

/* Makes the mean of equal values exact. Only one that is near the first value can be that, and takes a second pass. */
INLINE void F(refine)(int one, const Sequence *s, T *restrict mean, F(Sum) *sum) {
    T first[TILE], centre[TILE];
    int any = 0;
    F(read_first)(s, first);
    COLUMNS any |= F(near)(mean[i], first[i]);
    if (!any) return;
    F(centre)(one, s, first, centre, sum);
    COLUMNS if (F(near)(mean[i], first[i]) && centre[i] - centre[i] == 0) mean[i] = first[i] + centre[i];
}

INLINE void F(reduce)(int one, const Sequence *s, char *result) {
    int64_t mode = s->job->mode;
    T values[TILE], buffer[TILE], other[TILE], sign = mode == MINIMUM ? -1 : 1;
    F(Sum) sum;
    if (mode == MAXIMUM || mode == MINIMUM) {
        F(maximum)(one, 1, s, sign, values);
        COLUMNS values[i] *= sign;
    } else if (mode == VARIANCE && s->count) {
        T first[TILE];
        F(centre)(one, s, first, values, &sum);
        F(total)(one, SQUARES, s, &sum, first, values);
        COLUMNS values[i] = sum.whole[i] / s->count;
    } else if (mode == LOGSUMEXP) {
        F(sum_exp)(one, s, values, &sum, 0, buffer, other);
        COLUMNS values[i] += F(log)(sum.whole[i]);
    } else {
        F(total)(one, VALUES, s, &sum, NULL, NULL);
        double count = mode == SUM ? 1 : MAX(1, s->count);
        COLUMNS values[i] = sum.whole[i] / count;
        if (mode == CENTRE && s->count) F(refine)(one, s, values, &sum);
    }
    F(write_tile)(&s->job->totals, result, values, 1, s->w);
}

/* The softmax or its logarithm; or with `gradient`, that of logsumexp, which is the softmax times it. */
INLINE void F(normalize)(int one, const Sequence *s, const T *gradient) {
    const Floats *x = &s->job->x, *out = &s->job->out;
    int logs = s->job->mode == LOG_SOFTMAX, keeps = !logs && out->dtype <= FLOAT64;
    T peak[TILE], scale[TILE], buffer[TILE], other[TILE];
    F(Sum) sum;
    F(sum_exp)(one, s, peak, &sum, keeps, buffer, other);
    COLUMNS scale[i] = sum.whole[i] == 0 ? 1 : sum.whole[i];
    if (logs) COLUMNS scale[i] = F(log)(scale[i]);
    else COLUMNS scale[i] = (gradient ? gradient[i] : 1) / scale[i];
    F(repeat)(one, s, scale);
    if (logs) WRITE_TILES(s, x, EACH(n) y[i] = v[i] - OWN(peak) - OWN(scale))
    else FOR_TILES(s, x, out, {
        T *y = keeps ? F(load)(out, in_b, k, s->w, other) : other;
        if (!keeps) F(exponentials)(y, F(load)(x, in_a, k, s->w, buffer), peak, one, n);
        EACH(n) y[i] *= OWN(scale);
        F(store)(out, in_b, k, s->w, y);
    })
}

/* Of a variance, a sum, a mean, a maximum or a minimum. */
INLINE void F(reduce_gradient)(int one, const Sequence *s, T *restrict gradient) {
    const Floats *x = &s->job->x, *out = &s->job->out;
    int64_t mode = s->job->mode;
    T best[TILE], buffer[TILE], other[TILE], sign = mode == MINIMUM ? -1 : 1;
    if (mode == VARIANCE) {
        F(Sum) sum;
        T first[TILE];
        F(centre)(one, s, first, best, &sum);
        COLUMNS gradient[i] *= 2. / s->count;
        F(repeat)(one, s, gradient);
        WRITE_TILES(s, x, EACH(n) y[i] = (v[i] - OWN(first) - OWN(best)) * OWN(gradient))
        return;
    }
    if (mode <= MEAN) {
        if (mode == MEAN) COLUMNS gradient[i] /= MAX(1, s->count);
        if (one) EACH(MIN(TILE, s->count)) gradient[i] = gradient[0];
        F(repeat)(one, s, gradient);
        FOR_TILES(s, out, out, (void)n; F(write_tile)(out, in_a, gradient, k, s->w);)
        return;
    }
    F(Sum) ties;
    F(maximum)(one, 1, s, sign, best);
    F(repeat)(one, s, best);
    F(start)(one, &ties, s->size);
    FOR_TILES(s, x, x, {
        const T *restrict v = F(load)(x, in_a, k, s->w, buffer);
        EACH(n) other[i] = ((sign * v[i] == OWN(best)) | (v[i] != v[i])) ? 1 : 0;
        F(add_tile)(one, &ties, other, n, s->size);
    })
    F(close)(one, &ties, s->size, s->w);
    COLUMNS gradient[i] /= MAX(1, ties.whole[i]);
    F(repeat)(one, s, gradient);
    WRITE_TILES(s, x, EACH(n) {
        T share = OWN(gradient);
        y[i] = ((sign * v[i] == OWN(best)) | (v[i] != v[i])) ? share : 0;
    })
}

/* x holds the softmax, or its logarithm. */
INLINE void F(softmax_gradient)(int one, const Sequence *s) {
    const Floats *x = &s->job->x, *given = &s->job->gradient, *out = &s->job->out;
    int logs = s->job->mode == LOG_SOFTMAX;
    T total[TILE], buffer[TILE], other[TILE], third[TILE], zero = 0;
    F(Sum) sum;
    F(start)(one, &sum, s->size);
    FOR_TILES(s, x, given, {
        const T *restrict g = F(load)(given, in_b, k, s->w, third);
        const T *restrict v = logs ? NULL : F(load)(x, in_a, k, s->w, buffer);
        if (!logs) EACH(n) other[i] = g[i] * v[i];
        F(add_tile)(one, &sum, logs ? g : other, n, s->size);
    })
    F(close)(one, &sum, s->size, s->w);
    COLUMNS total[i] = sum.whole[i];
    F(repeat)(one, s, total);
    WRITE_TILES(s, x, {
        const T *restrict g = F(load)(given, first_row(s, given, line) + t * given->rows.step, k, s->w, third);
        if (logs) F(exponentials)(y, v, &zero, 1, n);
        if (logs) EACH(n) y[i] = g[i] - y[i] * OWN(total);
        else EACH(n) y[i] = v[i] * (g[i] - OWN(total));
    })
}

INLINE void F(sequence)(int one, const Sequence *s, int64_t number) {
    const Along *j = s->job;
    T gradient[TILE];
    char *row = j->mode >= SOFTMAX ? NULL : line_of(&j->totals.rows, number) + s->column * j->totals.across;
    if (row && !j->backward) {
        F(reduce)(one, s, row);
        return;
    }
    if (s->count) {
        if (row) F(read_tile)(&j->totals, gradient, row, 1, s->w);
        if (j->mode < LOGSUMEXP) F(reduce_gradient)(one, s, gradient);
        else if (row || !j->backward) F(normalize)(one, s, row ? gradient : NULL);
        else F(softmax_gradient)(one, s);
    }
    zero_padding(s);
}

CLONED_WIDELY static void F(along)(void *job, int64_t first, int64_t end) {
    const Along *j = job;
    const Plan *p = j->plan;
    for (int64_t task = first; task < end; task++) {
        int64_t number = j->blocks == 1 ? task : task / j->blocks, lines = j->packed ? 1 : p->per_group;
        Sequence s = {j, number * lines, (number + 1) * lines, (task - number * j->blocks) * j->block};
        s.w = MIN(j->block, j->columns - s.column), s.count = j->packed ? p->line[number].count : p->totals[number];
        if (j->columns == 1) {
            s.lanes = s.size = TILE;
            F(sequence)(1, &s, number);
            continue;
        }
        /* The order of a sum depends on the sequence's own length and on nothing else, such as its padding. */
        for (s.lanes = 1; s.lanes * j->columns <= FOLDED && s.lanes * s.lanes * 2 < s.count;) s.lanes *= 2;
        s.size = s.lanes * s.w;
        F(sequence)(0, &s, number);
    }
}

/* ---- Pointwise ---- */

/* A tile of an operand, whose rows are `step` values apart. If it is `single`, one value stands for a whole row. */
typedef struct {
    const T *values;
    int64_t step;
    int single;
} F(Operand);

/* Wide rows are used where they lie, even if they have gaps between them, and what is broadcast is not repeated. */
INLINE F(Operand) F(operand)(const Floats *f, char *at, int64_t k, int64_t w, T *buffer, int may_be_single) {
    int constant = !f->rows.step && (!f->across || w == 1);
    if (may_be_single && (constant || (!f->across && w >= 32))) {
        F(read_tile)(f, buffer, at, constant ? 1 : k, 1);
        return (F(Operand)){buffer, !constant, 1};
    }
    if (f->direct && w >= 32) return (F(Operand)){(const T *)at, f->rows.step / (int64_t)sizeof(T), 0};
    return (F(Operand)){F(load)(f, at, k, w, buffer), w, 0};
}

/* The first operand is never single. */
INLINE void F(compute)(int64_t op, int single, const Pointwise *j, T *restrict y, F(Operand) first, F(Operand) second,
                       int64_t k, int64_t w) {
#define ALL(value)                                                     \
    for (int64_t row = 0; row < k; row++, y += w) {                    \
        const T *restrict others = second.values + row * second.step;  \
        T other = *others;                                             \
        EACH(w) {                                                      \
            T a = first.values[row * first.step + i];                  \
            T b = single ? other : others[i];                          \
            (void)b, y[i] = value;                                     \
        }                                                              \
    }                                                                  \
    break
    T low = j->low, high = j->high;
    if (first.step == w && second.step == (single ? 0 : w)) w *= k, k = 1;
    switch (op) {
        case PLUS: ALL(a + b);
        case MINUS: ALL(a - b);
        case TIMES: ALL(a * b);
        case OVER: ALL(a / b);
        case CLAMP: ALL((a = a < low ? low : a) > high ? high : a);
        case CLAMP_GRADIENT: ALL(((a < low) | (a > high)) ? 0 : b);
        case TANH: ALL(F(tanh)(a));
        default: ALL(b * (1 - a * a));
    }
#undef ALL
}

INLINE void F(pointwise_as)(int64_t op, const Pointwise *j, int64_t first, int64_t end) {
    const Plan *p = j->plan;
    const Floats *a = &j->a, *b = &j->b, *out = &j->out;
    T buffers[3][TILE];
    int64_t bytes = out->rows.bytes, lanes = MAX(1, TILE / j->columns);
    for (int64_t task = first; task < end; task++) {
        Part part = part_of(task, j->parts, p->width);
        char *line_a = line_of(&a->rows, part.line), *line_b = line_of(&b->rows, part.line);
        char *to = out->rows.data + part.line * p->width * bytes;
        for (int64_t t = part.t, stop; t < part.end;) {
            for (stop = stretch_end(p, part.line, t, part.end, 1); t < stop; t += lanes)
                for (int64_t column = 0, k = MIN(lanes, stop - t); column < j->columns; column += TILE) {
                    int64_t w = MIN(TILE, j->columns - column);
                    char *at = to + t * bytes + column * out->across;
                    T *y = F(target)(out, at, k, w, buffers[2]);
                    char *in_a = line_a + t * a->rows.step + column * a->across;
                    char *in_b = line_b + t * b->rows.step + column * b->across;
                    F(Operand) left = F(operand)(a, in_a, k, w, buffers[0], 0);
                    F(Operand) right = F(operand)(b, in_b, k, w, buffers[1], 1);
                    if (right.single) F(compute)(op, 1, j, y, left, right, k, w);
                    else F(compute)(op, 0, j, y, left, right, k, w);
                    F(store)(out, at, k, w, y);
                }
            t = stretch_end(p, part.line, stop, part.end, 0);
            write_zeros(&out->writer, to + stop * bytes, (t - stop) * bytes);
        }
    }
}

CLONED static void F(pointwise)(void *job, int64_t first, int64_t end) {
    F(pointwise_as)(((const Pointwise *)job)->op, job, first, end);
}

/* ---- Adding by an index ---- */

/* Writes the sum or the mean of a list of rows, each of which names the next. */
INLINE void F(add_list)(const Add *j, char *to, char *const *rows, const int64_t *next, int64_t head) {
    const Floats *source = &j->source;
    T buffer[TILE], other[TILE];
    double whole[TILE];
    if (!next[head] && source->across == source->itemsize) {
        write_bytes(&j->out.writer, to, rows[head], j->out.rows.bytes);
        return;
    }
    for (int64_t column = 0; column < j->columns; column += TILE) {
        int64_t w = MIN(TILE, j->columns - column), count = 1, from = column * source->across;
        T *restrict part = F(target)(&j->out, to + column * j->out.across, 1, w, other);
        const T *restrict v = F(load)(source, rows[head] + from, 1, w, buffer);
        EACH(w) part[i] = v[i];
        for (int64_t entry = next[head]; entry; entry = next[entry], count++) {
            if (count == BLOCK) EACH(w) whole[i] = 0;
            if (count % BLOCK == 0) EACH(w) whole[i] += part[i], part[i] = 0;
            v = F(load)(source, rows[entry] + from, 1, w, buffer);
            EACH(w) part[i] += v[i];
        }
        T divisor = j->averages ? count : 1;
        if (count > BLOCK) EACH(w) part[i] = (whole[i] + part[i]) / divisor;
        else if (j->averages) EACH(w) part[i] /= divisor;
        F(store)(&j->out, to + column * j->out.across, 1, w, part);
    }
}

/* A task owns some rows of one line of the result. It links the rows that go to each into a list, and then sums each
 * list: so a sum is taken in one order whatever the threads, and in blocks however long it is. */
CLONED static void F(add)(void *job, int64_t first, int64_t end) {
    Add *j = job;
    const Plan *into = j->picks.source, *from = j->picks.target;
    int64_t bytes = j->out.rows.bytes, room = from->largest + 1; /* entry 0 ends a list */
    int64_t *picks = calloc(3 * room + into->width, 8), *next = picks ? picks + room : NULL;
    if (!picks) {
        j->starved = 1;
        return;
    }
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
                for (char *row = line_of(&j->source.rows, line); t < stop; t++)
                    rows[count++] = row + t * j->source.rows.step;
            }
        for (int64_t entry = count - 1; entry; entry--)
            if (part.t <= picks[entry] && picks[entry] < part.end)
                next[entry] = heads[picks[entry]], heads[picks[entry]] = entry;
        for (int64_t t = part.t, stop; t < part.end && !j->out.writer.zeroed; t = stop + 1) {
            for (stop = t; stop < part.end && !heads[stop];) stop++;
            write_zeros(&j->out.writer, to + t * bytes, (stop - t) * bytes); /* the rows that get none */
        }
        for (int64_t entry = 1; entry < count; entry++)
            if (part.t <= picks[entry] && picks[entry] < part.end && heads[picks[entry]] == entry)
                F(add_list)(j, to + picks[entry] * bytes, rows, next, entry), heads[picks[entry]] = 0;
    }
    free(picks);
}

#undef WRITE_TILES
