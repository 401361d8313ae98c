/* All that the kernels use beyond ISO C11, each with a stand-in for a platform that lacks it.
 *
 * Python's own configuration says what the system has. With RFX_ISO_C, every stand-in is used, so that they can be
 * tested anywhere.
 */
#include <stdint.h>

_Static_assert(sizeof(size_t) == 8, "the kernels pass 64-bit sizes to malloc and memcpy");

#ifndef RFX_ISO_C
#if defined(__GNUC__) || defined(__clang__)
#define WITH_GNU_C
#endif
#if defined(_WIN32)
#define WITH_WINDOWS
#elif defined(HAVE_PTHREAD_H)
#define WITH_PTHREADS
#endif
#if defined(WITH_PTHREADS) && defined(HAVE_DLFCN_H)
#define WITH_DLFCN
#endif
#if defined(__linux__) && defined(HAVE_SYS_MMAN_H)
#define WITH_MMAN
#endif
#endif

/* ---- The compiler ---- */

#ifdef WITH_GNU_C
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch(address)
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#else
#ifdef _MSC_VER
#define INLINE static __forceinline
#else
#define INLINE static inline
#endif
#define PREFETCH(address) (void)(address)
#define NOT_UNROLLED
#endif

/* Compiles a function a second time for processors with AVX2, and lets the loader choose. */
#if defined(WITH_GNU_C) && defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define VECTORIZED
#endif

/* -1 if either is negative, or if the product overflows. */
static int64_t product(int64_t a, int64_t b) {
#ifdef WITH_GNU_C
    int64_t result;
    return a < 0 || b < 0 || __builtin_mul_overflow(a, b, &result) ? -1 : result;
#else
    return a < 0 || b < 0 || (b && a > INT64_MAX / b) ? -1 : a * b;
#endif
}

/* ---- Memory ---- */

#ifdef WITH_MMAN
#include <sys/mman.h>
#include <unistd.h>
#endif

/* With small pages, a large fresh result spends most of its time in page faults. */
static void prefer_huge_pages(char *data, int64_t bytes) {
#if defined(WITH_MMAN) && defined(MADV_HUGEPAGE)
    if (bytes < 1 << 22) return;
    uintptr_t page = sysconf(_SC_PAGESIZE), first = ((uintptr_t)data + page - 1) & ~(page - 1);
    madvise((void *)first, (uintptr_t)data + bytes - first, MADV_HUGEPAGE);
#endif
}

/* ---- Threads ----
 *
 * `start_thread` runs a function on a thread that nobody joins, and returns whether it could.
 */

#if defined(WITH_PTHREADS)
#include <pthread.h>
#include <sched.h>

#define THREAD(name, argument) void *name(void *argument)

static int start_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    return pthread_create(&thread, NULL, function, argument) == 0 && (pthread_detach(thread), 1);
}

static void yield_core(void) { sched_yield(); }

#elif defined(WITH_WINDOWS)
#include <process.h>

/* windows.h would bring macros such as FAR and STRICT, which are names here. */
__declspec(dllimport) int __stdcall CloseHandle(void *handle);
__declspec(dllimport) int __stdcall SwitchToThread(void);

#define THREAD(name, argument) unsigned __stdcall name(void *argument)

static int start_thread(unsigned(__stdcall *function)(void *), void *argument) {
    uintptr_t thread = _beginthreadex(NULL, 0, function, argument, 0, NULL);
    return thread && (CloseHandle((void *)thread), 1);
}

static void yield_core(void) { SwitchToThread(); }

#else
#define THREAD(name, argument) int name(void *argument)

static int start_thread(int (*function)(void *), void *argument) { return 0; }

static void yield_core(void) {}
#endif
