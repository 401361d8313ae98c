/* The kernel that orders each line's floats. It works on keys: unsigned integers whose order is the one asked for. */

#define FEW 24    /* so many entries are sorted by insertion */
#define GLANCE 32 /* so many values are ruled out at once */

enum { ASCENDING, DESCENDING, NAN_FIRST };

typedef struct {
    uint64_t key;
    int64_t at;
} Entry;

typedef struct {
    Along along;
    int64_t *result, k, longest; /* k is -1 for a result over the packed rows */
    _Atomic int starved;
} Order;

typedef struct {
    uint64_t infinity, flip, nan;
} Keys;

static Keys keys_for(const Along *a) {
    static const uint64_t infinities[] = {0x7f800000, UINT64_C(0x7ff) << 52, 0x7f80, 0x7c00};
    return (Keys){infinities[a->x.dtype], -(uint64_t)(a->mode == DESCENDING), -(uint64_t)(a->mode == ASCENDING)};
}

/* Both zeros get one key, as do all NaNs. Each width has its own arithmetic, so that a vector holds many. */
#define KEY_OF(U)                                                                           \
    INLINE U key_##U(const char *at, Keys keys) {                                           \
        U bits, sign = (U)1 << (8 * sizeof(U) - 1);                                         \
        memcpy(&bits, at, sizeof(U));                                                       \
        U magnitude = bits & (sign - 1), negative = -(U)(bits >= sign);                     \
        U key = (U)(sign + ((magnitude ^ negative) - negative)) ^ (U)keys.flip;             \
        return magnitude > (U)keys.infinity ? (U)keys.nan : key;                            \
    }                                                                                       \
                                                                                            \
    INLINE int any_below_##U(const char *at, Keys keys, U bar) {                            \
        U found = 0;                                                                        \
        EACH_LANE(GLANCE) found |= key_##U(at + i * sizeof(U), keys) < bar;                 \
        return found != 0;                                                                  \
    }                                                                                       \
                                                                                            \
    /* The first best of each of w columns that lie side by side. */                        \
    INLINE void best_##U(int64_t *result, const char *from, int64_t n, int64_t w, int64_t step, Keys keys) { \
        U best[TILE];                                                                       \
        uint32_t at[TILE];                                                                  \
        EACH(w) best[i] = key_##U(from + i * sizeof(U), keys), at[i] = 0;                   \
        for (uint32_t t = 1; t < n; t++)                                                    \
            EACH(w) {                                                                       \
                U key = key_##U(from + t * step + i * sizeof(U), keys), old = best[i];      \
                uint32_t where = at[i];                                                     \
                at[i] = key < old ? t : where, best[i] = key < old ? key : old;             \
            }                                                                               \
        EACH(w) result[i] = at[i];                                                          \
    }

KEY_OF(uint16_t)
KEY_OF(uint32_t)
KEY_OF(uint64_t)

#define BY_SIZE(f, ...) \
    (size == 4 ? f##_uint32_t(__VA_ARGS__) : size == 2 ? f##_uint16_t(__VA_ARGS__) : f##_uint64_t(__VA_ARGS__))

/* Puts an entry among n sorted ones, after those with its key. */
INLINE void insert(Entry *entries, int64_t n, Entry entry) {
    for (; n && entry.key < entries[n - 1].key; n--) entries[n] = entries[n - 1];
    entries[n] = entry;
}

/* Sorts stably, a byte of the keys at a time. Returns which of the two arrays holds the result. */
INLINE Entry *sort_entries(int size, Entry *entries, Entry *other, int64_t n) {
    if (n <= FEW) {
        for (int64_t i = 1; i < n; i++) insert(entries, i, entries[i]);
        return entries;
    }
    int64_t starts[8][256];
    memset(starts, 0, size * sizeof *starts);
    for (int64_t i = 0; i < n; i++)
        for (int byte = 0; byte < size; byte++) starts[byte][entries[i].key >> 8 * byte & 255]++;
    for (int byte = 0; byte < size; byte++) {
        int64_t *start = starts[byte];
        if (start[entries->key >> 8 * byte & 255] == n) continue;
        for (int64_t digit = 0, total = 0, count; digit < 256; digit++)
            count = start[digit], start[digit] = total, total += count;
        for (int64_t i = 0; i < n; i++) other[start[entries[i].key >> 8 * byte & 255]++] = entries[i];
        Entry *sorted = other;
        other = entries, entries = sorted;
    }
    return entries;
}

/* The first k of n values, where 0 < k <= n. Candidates are collected, and thinned to k whenever there are many. */
INLINE Entry *first_entries(int size, const Order *j, const char *from, int64_t n, int64_t k, Entry *entries) {
    Keys keys = keys_for(&j->along);
    int64_t step = j->along.x.rows.step, room = k <= FEW ? k : MIN(n, 4 * k), held = 0, t = 0;
    Entry *other = entries + j->longest;
    for (; t < room; t++) entries[held++] = (Entry){BY_SIZE(key, from + t * step, keys), t};
    for (;;) {
        Entry *sorted = sort_entries(size, entries, other, held);
        if (sorted != entries) other = entries, entries = sorted;
        uint64_t bar = entries[k - 1].key;
        for (held = k; t < n && (k <= FEW || held < room); t++) {
            if (step == size && t % GLANCE == 0) {
                while (t + GLANCE < n && !BY_SIZE(any_below, from + t * size, keys, bar)) t += GLANCE;
            }
            uint64_t key = BY_SIZE(key, from + t * step, keys);
            if (key >= bar) continue;
            if (k <= FEW) insert(entries, k - 1, (Entry){key, t}), bar = entries[k - 1].key;
            else entries[held++] = (Entry){key, t};
        }
        if (held == k) return entries;
    }
}

VECTORIZED static void best_tasks(void *job, int64_t first, int64_t end) {
    Order *j = job;
    const Along *a = &j->along;
    for (int64_t task = first, size = a->x.itemsize; task < end; task++) {
        int64_t line = task / a->blocks, n = a->plan->line[line].count;
        Sequence s = {a, line, line + 1, task % a->blocks * TILE};
        int64_t *result = j->result + line * a->columns + s.column, w = MIN(TILE, a->columns - s.column);
        if (n) BY_SIZE(best, result, first_row(&s, &a->x, line), n, w, a->x.rows.step, keys_for(a));
    }
}

VECTORIZED_WIDELY static void order_tasks(void *job, int64_t first, int64_t end) {
    Order *j = job;
    const Along *a = &j->along;
    const Plan *p = a->plan;
    Entry *entries = malloc((2 * j->longest + 1) * sizeof(Entry));
    if (!entries) {
        j->starved = 1;
        return;
    }
    for (int64_t task = first; task < end; task++) {
        int64_t line = task / a->columns, n = p->line[line].count, k = j->k < 0 ? n : MIN(n, j->k);
        if (!k) continue;
        Sequence s = {a, line, line + 1, task % a->columns};
        const char *from = first_row(&s, &a->x, line);
        const Entry *found = a->x.itemsize == 4   ? first_entries(4, j, from, n, k, entries)
                             : a->x.itemsize == 2 ? first_entries(2, j, from, n, k, entries)
                                                  : first_entries(8, j, from, n, k, entries);
        int64_t row = j->k < 0 ? line / p->per_group * a->x.rows.width + p->line[line].start : line * j->k;
        for (int64_t i = 0; i < k; i++) j->result[(row + i) * a->columns + s.column] = found[i].at;
    }
    free(entries);
}

/* `args` are the engine, the direction, the plan, whether the rows are packed, the dtype, the rows, k,
 * and the int64 zeros to write to. */
static PyObject *order(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Order j = {.starved = 0};
    Along *a = &j.along;
    Array x;
    if (!begin_along(&call, a, args, given, 8, ASCENDING, NAN_FIRST) || !integer(args[6], &j.k) ||
        !require(j.k >= 0 || a->packed, "k is negative") || !read_rows(&call, a, &a->x, &x, args[5], Py_None, args[4]))
        return finish(&call);
    Py_buffer *view = &call.held[call.holds];
    if (PyObject_GetBuffer(args[7], view, PyBUF_CONTIG) < 0) return finish(&call);
    call.holds++, j.result = view->buf;
    const Rows *r = &a->x.rows;
    a->columns = r->bytes / a->x.itemsize;
    int64_t rows = j.k < 0 ? r->lines * r->width : product(a->plan->lines, j.k);
    int fits = view->len == product(product(rows, a->columns), 8) && (uintptr_t)view->buf % 8 == 0;
    if (require(fits, "the result does not fit")) {
        for (int64_t line = 0; line < a->plan->lines; line++) j.longest = MAX(j.longest, a->plan->line[line].count);
        int64_t work = 4 * r->lines * r->width * r->bytes; /* in the bytes that a copy would move meanwhile */
        int across = j.k == 1 && a->columns >= 8 && a->x.across == a->x.itemsize && j.longest <= UINT32_MAX;
        a->blocks = across ? (a->columns + TILE - 1) / TILE : a->columns;
        Work tasks = across ? best_tasks : order_tasks;
        if (view->len) run(tasks, &j, a->plan->lines * a->blocks, threads_for(&call, work), work);
        if (j.starved) PyErr_NoMemory();
        call.result = Py_NewRef(Py_None);
    }
    return finish(&call);
}
