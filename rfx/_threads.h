/* Shares a loop among threads that live for one call.
 *
 * With no pool there is no state for a fork to break, and none that two Python threads could share. The caller
 * works too, and never waits for a thread that has not started, so a busy machine costs no more than one thread.
 */
#include <pthread.h>
#include <sched.h>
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

static void drain(Team *team) {
    for (int64_t first; (first = atomic_fetch_add(&team->next, team->claim)) < team->tasks;) {
        int64_t end = first + team->claim < team->tasks ? first + team->claim : team->tasks;
        team->work(team->job, first, end);
        atomic_fetch_add(&team->done, end - first);
    }
}

static void leave(Team *team) {
    if (atomic_fetch_sub(&team->users, 1) == 1) free(team);
}

static void *assist(void *team) {
    drain(team);
    leave(team);
    return NULL;
}

static int useful_threads(int64_t threads, int64_t bytes) {
    if (threads > bytes / BYTES_PER_THREAD) threads = bytes / BYTES_PER_THREAD;
    return threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : (int)threads;
}

/* Runs work over [0, tasks), which writes `bytes` in all. */
static void share(Work work, void *job, int64_t tasks, int threads, int64_t bytes) {
    Team *team = threads > 1 && tasks > 1 ? malloc(sizeof(Team)) : NULL;
    if (!team) {
        work(job, 0, tasks);
        return;
    }
    *team = (Team){work, job, tasks, 1 + tasks / (1 + bytes / BYTES_PER_CLAIM), 0, 0, threads};
    for (int i = 1; i < threads; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, assist, team) == 0)
            pthread_detach(thread);
        else
            atomic_fetch_sub(&team->users, 1);
    }
    drain(team);
    while (atomic_load(&team->done) < tasks) sched_yield();
    leave(team);
}
