/* The kernel that keeps the largest or the smallest of the rows that an index sends to one place. NaN wins. */

typedef struct {
    Picks picks;
    Floats source; /* int64 is read as float64 is */
    Fill start;
    char *result;
    int64_t mode, columns;
} Extrema;

/* A task is one line of the result. */
#define EXTREMA(T)                                                                                        \
    INLINE void meet_##T(int largest, char *restrict to, const char *restrict from, int64_t across, int64_t n) { \
        EACH(n) {                                                                                         \
            T best, value;                                                                                \
            memcpy(&best, to + i * sizeof(T), sizeof(T)), memcpy(&value, from + i * across, sizeof(T));   \
            best = ((largest ? value > best : value < best) | (value != value)) ? value : best;           \
            memcpy(to + i * sizeof(T), &best, sizeof(T));                                                 \
        }                                                                                                 \
    }                                                                                                     \
                                                                                                          \
    static void extrema_##T(void *job, int64_t first, int64_t end) {                                      \
        Extrema *j = job;                                                                                 \
        const Plan *into = j->picks.source, *from = j->picks.target;                                      \
        const Rows *s = &j->source.rows;                                                                  \
        int64_t picks[PICKS], across = j->source.across;                                                  \
        for (int64_t group = first; group < end; group++) {                                               \
            char *to = j->result + group * into->width * s->bytes;                                        \
            fill_bytes(&j->start, to, into->width * s->bytes);                                            \
            for (int64_t line = group * from->per_group; line < (group + 1) * from->per_group; line++)    \
                for (int64_t t = 0, stop; t < from->width; t = stretch_end(from, line, stop, from->width, 0)) { \
                    stop = stretch_end(from, line, t, MIN(from->width, t + PICKS), 1);                    \
                    resolve(&j->picks, picks, line, t, stop - t, into->line[group].limit);                \
                    const char *rows = line_of(s, line);                                                  \
                    for (int64_t k = 0; k < stop - t; k++) {                                              \
                        if (picks[k] < 0) continue;                                                       \
                        char *best = to + picks[k] * s->bytes;                                            \
                        const char *row = rows + (t + k) * s->step;                                       \
                        if (across != sizeof(T)) meet_##T(j->mode == MAXIMUM, best, row, across, j->columns); \
                        else if (j->mode == MAXIMUM) meet_##T(1, best, row, sizeof(T), j->columns);       \
                        else meet_##T(0, best, row, sizeof(T), j->columns);                               \
                    }                                                                                     \
                }                                                                                         \
        }                                                                                                 \
    }

EXTREMA(float)
EXTREMA(double)
EXTREMA(int64_t)

/* `args` are those of `add`, then whether the values are integers, the mode, and the item that each row starts as. */
static PyObject *extrema(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Extrema j;
    Array source, result;
    if (!begin(&call, args, given, 12) || !read_picks(&call, &j.picks, args + 1)) return finish(&call);
    const Plan *into = j.picks.source, *from = j.picks.target;
    Shape shape;
    int integers = args[9] == Py_True;
    if (integer(args[10], &j.mode) && require(j.mode == MAXIMUM || j.mode == MINIMUM, "no such mode") &&
        read_sent(&call, &j.picks, &j.source, &source, &shape, args + 6) &&
        require(source.itemsize == 8 || (source.itemsize == 4 && !integers), "the array has another dtype") &&
        read_fill(&j.start, args[11], source.itemsize) &&
        make_result(&call, &result, &source, &shape, &j.start.writer)) {
        int64_t bytes = MAX(into->lines * into->width, from->lines * from->width) * j.source.rows.bytes;
        j.result = result.data, j.columns = j.source.rows.bytes / source.itemsize;
        Work work = integers ? extrema_int64_t : source.itemsize == 8 ? extrema_double : extrema_float;
        if (into->lines) run(work, &j, into->lines, threads_for(&call, bytes), bytes);
    }
    return finish_picks(&call, &j.picks);
}
