/* The kernel that orders each line's floats. It works on keys: unsigned integers whose order is the one asked for. */

#define FEW 24 /* so many entries are sorted by insertion */

typedef struct {
    uint64_t key;
    int64_t at;
} Entry;

typedef struct {
    Along along;
    int64_t *result, k, longest; /* k is -1 for a result over the packed rows */
    int descending;
    _Atomic int starved;
} Order;

/* Both zeros get one key, and every NaN that of the largest value. */
INLINE uint64_t key_of(int size, const char *at, uint64_t infinity, uint64_t flip) {
    uint16_t half;
    uint32_t word;
    uint64_t bits, sign = UINT64_C(1) << (8 * size - 1);
    if (size == 2) memcpy(&half, at, 2), bits = half;
    else if (size == 4) memcpy(&word, at, 4), bits = word;
    else memcpy(&bits, at, 8);
    uint64_t magnitude = bits & (sign - 1), negative = -(uint64_t)(bits >= sign);
    uint64_t key = magnitude > infinity ? 2 * sign - 1 : sign + ((magnitude ^ negative) - negative);
    return (key ^ flip) & (2 * sign - 1);
}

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
    static const uint64_t infinities[] = {0x7f800000, UINT64_C(0x7ff) << 52, 0x7f80, 0x7c00};
    uint64_t infinity = infinities[j->along.x.dtype], flip = -(uint64_t)j->descending;
    int64_t step = j->along.x.rows.step, room = k <= FEW ? k : MIN(n, 4 * k), held = 0, t = 0;
    Entry *other = entries + j->longest;
    for (; t < room; t++) entries[held++] = (Entry){key_of(size, from + t * step, infinity, flip), t};
    for (;;) {
        Entry *sorted = sort_entries(size, entries, other, held);
        if (sorted != entries) other = entries, entries = sorted;
        uint64_t bar = entries[k - 1].key;
        for (held = k; t < n && (k <= FEW || held < room); t++) {
            uint64_t key = key_of(size, from + t * step, infinity, flip);
            if (key >= bar) continue;
            if (k <= FEW) insert(entries, k - 1, (Entry){key, t}), bar = entries[k - 1].key;
            else entries[held++] = (Entry){key, t};
        }
        if (held == k) return entries;
    }
}

static void order_tasks(void *job, int64_t first, int64_t end) {
    Order *j = job;
    const Along *a = &j->along;
    const Plan *p = a->plan;
    Entry *entries = malloc((2 * j->longest + 1) * sizeof(Entry));
    if (!entries) return (void)(j->starved = 1);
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

/* `args` are the engine, whether the order descends, the plan, whether the rows are packed, the dtype, the rows, k,
 * and the int64 zeros to write to. */
static PyObject *order(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Call call;
    Order j = {.starved = 0};
    Along *a = &j.along;
    Array x;
    if (!begin_along(&call, a, args, given, 8, 0, 1) || !integer(args[6], &j.k) ||
        !require(j.k >= 0 || a->packed, "k is negative") || !read_rows(&call, a, &a->x, &x, args[5], Py_None, args[4]))
        return finish(&call);
    Py_buffer *view = &call.held[call.holds];
    if (PyObject_GetBuffer(args[7], view, PyBUF_CONTIG) < 0) return finish(&call);
    call.holds++, j.result = view->buf, j.descending = a->mode;
    const Rows *r = &a->x.rows;
    a->columns = r->bytes / a->x.itemsize;
    int64_t rows = j.k < 0 ? r->lines * r->width : product(a->plan->lines, j.k);
    int fits = view->len == product(product(rows, a->columns), 8) && (uintptr_t)view->buf % 8 == 0;
    if (require(fits, "the result does not fit")) {
        for (int64_t line = 0; line < a->plan->lines; line++) j.longest = MAX(j.longest, a->plan->line[line].count);
        int64_t work = 4 * r->lines * r->width * r->bytes; /* in the bytes that a copy would move meanwhile */
        if (view->len) run(order_tasks, &j, a->plan->lines * a->columns, threads_for(&call, work), work);
        if (j.starved) PyErr_NoMemory();
        call.result = Py_NewRef(Py_None);
    }
    return finish(&call);
}
