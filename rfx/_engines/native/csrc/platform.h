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
#if defined(WITH_GNU_C) && defined(__x86_64__) && defined(__linux__)
#define WITH_AVX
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

/* Compiles a function also for processors with AVX2, or for those with AVX-512 too, and lets the loader choose. The
 * wider vectors pay where there is much to compute. A loop that waits for memory is up to a fifth slower with them.
 * Only a task's outermost function chooses: GCC has each version call the same version of another function. */
#if defined(WITH_GNU_C) && defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default")))
#define VECTORIZED_WIDELY __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORIZED_WIDELY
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
#endif

#define CACHE_LINE 64

/* `stream` writes whole cache lines past the caches: a copy, or zeros if `from` is NULL. Other threads see them after
 * `end_streams`. */
#ifdef WITH_AVX
#include <immintrin.h>
#include <stdio.h>

/* 0 if it is not known. In a virtual machine, sysconf may give that of all the host's cores. */
static int64_t last_cache_bytes(void) {
    int kibibytes = 0;
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/cache/index3/size", "re");
    if (file && fscanf(file, "%dK", &kibibytes) != 1) kibibytes = 0;
    if (file) fclose(file);
    return kibibytes * INT64_C(1024);
}

static int can_stream(void) { return __builtin_cpu_supports("avx"); }

__attribute__((target("avx"))) static void stream(char *to, const char *from, int64_t bytes) {
    for (int64_t i = 0; from && i < bytes; i += 32)
        _mm256_stream_si256((__m256i *)(to + i), _mm256_loadu_si256((const __m256i *)(from + i)));
    for (int64_t i = 0; !from && i < bytes; i += 32) _mm256_stream_si256((__m256i *)(to + i), _mm256_setzero_si256());
}

static void end_streams(void) { _mm_sfence(); }
#else
static int64_t last_cache_bytes(void) { return 0; }

static int can_stream(void) { return 0; }

static void stream(char *to, const char *from, int64_t bytes) {}

static void end_streams(void) {}
#endif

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
