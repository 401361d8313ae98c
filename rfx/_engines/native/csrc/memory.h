/* The memory of results, and the two ways to write it: through the processor's caches, or past them. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAPPED_BYTES (1 << 25) /* malloc takes more than this from the system, whose pages are zero already */

/* It has room for the bytes that were asked for, from its first cache line on. */
typedef struct {
    char *start;
    int64_t mapped; /* its size if it is a mapping, and 0 if it is from malloc */
} Memory;

static Memory from_malloc(int64_t bytes, int *zeroed) {
    *zeroed = *zeroed && bytes > MAPPED_BYTES;
    return (Memory){*zeroed ? calloc(1, bytes + CACHE_LINE) : malloc(bytes + CACHE_LINE), 0};
}

/* ---- Large results ----
 *
 * The system faults in and clears each page of a new mapping, which takes longer than most kernels do. So a large
 * result gets huge pages, and the last few that were freed are kept for the next ones. The system may take their pages
 * back whenever it is short of memory.
 */
#if defined(WITH_MMAN) && defined(MADV_HUGEPAGE) && defined(MADV_FREE)
#define HUGE_PAGE (INT64_C(1) << 21)
#define SPARES 16
#define SPARE_BYTES (1 << 28)

static Memory spares[SPARES]; /* the one that was freed last comes last */
static int64_t spare_count, spare_bytes;
static atomic_flag spares_in_use = ATOMIC_FLAG_INIT; /* nobody waits for it, so a fork cannot leave anyone stuck */

static Memory remove_spare(int64_t i) {
    Memory memory = spares[i];
    memmove(spares + i, spares + i + 1, (--spare_count - i) * sizeof *spares);
    spare_bytes -= memory.mapped;
    return memory;
}

static Memory take_spare(int64_t bytes) {
    Memory found = {NULL, 0};
    if (atomic_flag_test_and_set(&spares_in_use)) return found;
    for (int64_t i = spare_count - 1; i >= 0 && !found.start; i--)
        if (bytes <= spares[i].mapped && spares[i].mapped - bytes <= bytes / 2) found = remove_spare(i);
    atomic_flag_clear(&spares_in_use);
    return found;
}

static int keep_spare(Memory memory) {
    if (memory.mapped > SPARE_BYTES || madvise(memory.start, memory.mapped, MADV_FREE) != 0) return 0;
    if (atomic_flag_test_and_set(&spares_in_use)) return 0;
    while (spare_count == SPARES || spare_bytes + memory.mapped > SPARE_BYTES) {
        Memory oldest = remove_spare(0);
        munmap(oldest.start, oldest.mapped);
    }
    spares[spare_count++] = memory, spare_bytes += memory.mapped;
    atomic_flag_clear(&spares_in_use);
    return 1;
}

/* A mapping that starts on a huge page. */
static Memory map(int64_t bytes) {
    char *start = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return (Memory){NULL, 0};
    int64_t before = -(uintptr_t)start % HUGE_PAGE;
    if (before) munmap(start, before);
    munmap(start + before + bytes, HUGE_PAGE - before);
    madvise(start + before, bytes, MADV_HUGEPAGE);
    return (Memory){start + before, bytes};
}

/* A caller that would like zeros sets `zeroed`, and learns from it whether it has got them. */
static Memory allocate(int64_t bytes, int *zeroed) {
    if (bytes < 2 * HUGE_PAGE) return from_malloc(bytes, zeroed);
    bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    Memory spare = take_spare(bytes);
    *zeroed = *zeroed && !spare.start;
    return spare.start ? spare : map(bytes);
}

static void deallocate(Memory memory) {
    if (!memory.mapped) free(memory.start);
    else if (!keep_spare(memory)) munmap(memory.start, memory.mapped);
}
#else
static Memory allocate(int64_t bytes, int *zeroed) { return from_malloc(bytes, zeroed); }

static void deallocate(Memory memory) { free(memory.start); }
#endif

/* ---- Writing ----
 *
 * An ordinary store first reads the memory that it overwrites into the caches. One that *streams* does not, and so
 * takes half the time where the caches are too small anyway. Padding is seldom read again, so its zeros stream sooner.
 */

#define STREAMED_ZEROS (1 << 22)
#define LONG_STRETCH (1 << 14) /* to change between the two ways more often than this is slower than either */

static int64_t streamed_bytes = 1 << 24;

/* A result streams if it does not fit the last cache together with an operand of its size. */
static void measure_the_cache(void) {
    int64_t half = last_cache_bytes() / 2;
    if (half > 0 && half < streamed_bytes) streamed_bytes = half;
}

/* How to write one result. */
typedef struct {
    int zeroed; /* it holds zeros already */
    int streams, streams_zeros;
} Writer;

static Writer writer_for(int64_t bytes, int zeroed) {
    int large = bytes >= STREAMED_ZEROS && can_stream();
    return (Writer){zeroed, large && bytes >= streamed_bytes, large};
}

/* Only whole cache lines stream. That pays unless many are shared with what is written before and after. */
INLINE int worth_streaming(const char *to, int64_t bytes) {
    return bytes >= 1024 || (bytes > 0 && ((uintptr_t)to | bytes) % CACHE_LINE == 0);
}

INLINE void write_bytes(const Writer *w, char *to, const char *from, int64_t bytes) {
    if (!w->streams || !worth_streaming(to, bytes)) {
        memcpy(to, from, bytes);
        return;
    }
    int64_t head = -(uintptr_t)to % CACHE_LINE, tail = (bytes - head) % CACHE_LINE;
    if (head) memcpy(to, from, head);
    stream(to + head, from + head, bytes - head - tail);
    if (tail) memcpy(to + bytes - tail, from + bytes - tail, tail);
}

INLINE void write_zeros(const Writer *w, char *to, int64_t bytes) {
    if (w->zeroed || bytes <= 0) return;
    if (w->streams ? !worth_streaming(to, bytes) : !w->streams_zeros || bytes < LONG_STRETCH) {
        memset(to, 0, bytes);
        return;
    }
    int64_t head = -(uintptr_t)to % CACHE_LINE, tail = (bytes - head) % CACHE_LINE;
    if (head) memset(to, 0, head);
    stream(to + head, NULL, bytes - head - tail);
    if (tail) memset(to + bytes - tail, 0, tail);
}
