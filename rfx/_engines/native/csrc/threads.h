/* Shares a loop among threads. A positive count starts threads for one call; a negative one borrows OpenMP's.
 *
 * Threads that live for one call leave no state for a fork to break, and none that two Python threads could share. The
 * caller works too, and never waits for one that has not started. But after each of its own ops, a framework on OpenMP
 * keeps its threads spinning on the cores that new ones need. So its team does the work, if its runtime is loaded.
 */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#define MAX_THREADS 64
#define BYTES_PER_THREAD (1 << 20) /* less than this is copied before a new thread has started */
#define BYTES_PER_CLAIM (1 << 18)

typedef void (*Work)(void *job, int64_t first, int64_t end);

typedef struct {
    Work work;
    void *job;
    int64_t tasks, claim;
    _Atomic int64_t next, done;
    _Atomic int users;
} Team;

static void drain(void *shared) {
    Team *team = shared;
    for (int64_t first; (first = atomic_fetch_add(&team->next, team->claim)) < team->tasks;) {
        int64_t end = first + team->claim < team->tasks ? first + team->claim : team->tasks;
        team->work(team->job, first, end);
        end_streams();
        atomic_fetch_add(&team->done, end - first);
    }
}

static void leave(Team *team) {
    if (atomic_fetch_sub(&team->users, 1) == 1) free(team);
}

static THREAD(assist, team) {
    drain(team);
    leave(team);
    return 0;
}

static int useful_threads(int64_t threads, int64_t bytes) {
    int64_t most = bytes / BYTES_PER_THREAD < MAX_THREADS ? bytes / BYTES_PER_THREAD : MAX_THREADS;
    return most < 1 || threads == 0 ? 1 : (int)(threads > most || threads < -most ? most : llabs(threads));
}

#ifdef WITH_DLFCN
#include <dlfcn.h>
#include <time.h>

#define STALL 1000000 /* nanoseconds */

typedef struct {
    Team *team;
    pthread_t caller;
    int64_t busy; /* for how long the caller itself worked */
} Loan;

static _Atomic int forked; /* OpenMP's threads do not survive a fork, and it would wait for them for ever */

static void note_fork(void) { forked = 1; }

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void drain_and_note(void *shared) {
    Loan *loan = shared;
    int64_t start = nanoseconds();
    drain(loan->team);
    if (pthread_equal(pthread_self(), loan->caller)) loan->busy = nanoseconds() - start;
}

/* OpenMP waits for each of its threads, and so for a whole time slice if another process has that thread's core.
 * After such a stall it is left alone for long enough that stalls take a small share of the time. */
static int share_with_openmp(Team *team, int64_t threads) {
    static _Atomic int64_t shunned_until;
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned) = NULL;
    int64_t start = nanoseconds();
    if (threads >= 0 || threads < -4096 || forked || start < shunned_until) return 0;
    *(void **)&parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    if (!parallel) return 0;
    Loan loan = {team, pthread_self(), 0};
    parallel(drain_and_note, &loan, -threads, 0); /* all of them, since a smaller team would end the others */
    int64_t end = nanoseconds(), stall = end - start - loan.busy;
    if (stall > STALL) shunned_until = end + 32 * stall;
    return 1;
}
#else
static void watch_for_forks(void) {}

static int share_with_openmp(Team *team, int64_t threads) { return 0; }
#endif

/* Runs work over [0, tasks), which writes `bytes` in all. */
static void share(Work work, void *job, int64_t tasks, int64_t threads, int64_t bytes) {
    int count = useful_threads(threads, bytes);
    Team *team = count > 1 && tasks > 1 ? malloc(sizeof(Team)) : NULL;
    if (!team) {
        work(job, 0, tasks);
        end_streams();
        return;
    }
    *team = (Team){work, job, tasks, 1 + tasks / (1 + bytes / BYTES_PER_CLAIM), 0, 0, 1};
    if (!share_with_openmp(team, threads))
        for (int i = 1; i < count; i++) {
            atomic_fetch_add(&team->users, 1);
            if (!start_thread(assist, team)) atomic_fetch_sub(&team->users, 1);
        }
    drain(team);
    while (atomic_load(&team->done) < tasks) yield_core();
    leave(team);
}
