/* The kernel for running sums within lines. They are kept in double, whatever the dtype. */

typedef struct {
    Along along;
    double discount;
} Scan;

#define SCAN(T)                                                                                          \
    CLONED_##T static void scan_##T(void *job, int64_t first, int64_t end) {                             \
        const Along *j = job;                                                                            \
        const Floats *x = &j->x, *out = &j->out;                                                         \
        T buffer[TILE], other[TILE];                                                                     \
        double sums[TILE], discount = ((const Scan *)job)->discount;                                     \
        for (int64_t task = first; task < end; task++) {                                                 \
            int64_t line = task / j->blocks, rows = j->plan->line[line].count;                           \
            Sequence s = {j, line, line + 1, task % j->blocks * TILE};                                   \
            int64_t w = s.w = MIN(TILE, j->columns - s.column);                                          \
            EACH(w) sums[i] = 0;                                                                         \
            for (int64_t done = 0, k; done < rows; done += k) {                                          \
                k = MIN(TILE / w, rows - done);                                                          \
                int64_t t = j->mode ? rows - done - k : done;                                            \
                char *to = first_row(&s, out, line) + t * out->rows.step;                                \
                const T *v = load_##T(x, first_row(&s, x, line) + t * x->rows.step, k, w, buffer);       \
                T *y = target_##T(out, to, k, w, other);                                                 \
                double sum = *sums;                                                                      \
                for (int64_t row = 0; row < k; row++) {                                                  \
                    int64_t at = (j->mode ? k - 1 - row : row) * w;                                      \
                    if (w == 1) y[at] = sum = sum * discount + v[at];                                    \
                    else EACH(w) y[at + i] = sums[i] = sums[i] * discount + v[at + i];                   \
                }                                                                                        \
                if (w == 1) *sums = sum;                                                                 \
                store_##T(out, to, k, w, y);                                                             \
            }                                                                                            \
            zero_padding(&s);                                                                            \
        }                                                                                                \
    }

SCAN(float)
SCAN(double)

/* `args` are the engine, whether the sums run backward, the plan, whether the rows are packed, the dtype, the rows and
 * the discount. */
static PyObject *scan(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Scan job;
    Along *j = &job.along;
    Array x;
    if (begin_along(&call, j, args, given, 7, 0, 1) && require(PyFloat_Check(args[6]), "the discount is no float") &&
        read_rows(&call, j, &j->x, &x, args[5], Py_None, args[4]) &&
        make_rows(&call, j, &x, &x.shape, Py_None, args[4])) {
        int64_t bytes = j->x.rows.lines * j->x.rows.width * j->x.rows.bytes;
        job.discount = PyFloat_AsDouble(args[6]);
        j->columns = j->x.rows.bytes / j->x.itemsize, j->blocks = (j->columns + TILE - 1) / TILE;
        Work work = j->x.dtype == FLOAT64 ? scan_double : scan_float;
        if (bytes) run(work, &job, j->plan->lines * j->blocks, threads_for(&call, bytes), bytes);
    }
    return finish(&call);
}
