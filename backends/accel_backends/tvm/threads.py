"""Runs the kernels' parallel loops on PyTorch's OpenMP threads.

Idle OpenMP threads spin for milliseconds, so a second pool would fight them for the cores after
every PyTorch operator. TVM's code starts a parallel loop through a pointer that the loader sets
to TVM's pool. This source, linked into each build, hides that pointer and sets it itself.
"""

LAUNCHER = """
typedef struct { void *barrier; int count; } Team;
typedef int Task(int number, Team *team, void *arguments);
typedef struct { Task *task; void *arguments; } Loop;

/* Weak, so that a PyTorch without OpenMP runs the kernels on the calling thread. */
__attribute__((weak)) void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
__attribute__((weak)) int omp_get_num_threads(void);
__attribute__((weak)) int omp_get_thread_num(void);

static __thread unsigned workers;

/* Each kernel calls this before its parallel loop. */
__attribute__((visibility("hidden"))) int accel_set_workers(long count) {
    workers = count;
    return 0;
}

static void run_share(void *data) {
    Loop *loop = data;
    Team team = {0, omp_get_num_threads()};
    loop->task(omp_get_thread_num(), &team, loop->arguments);
}

static int launch(Task *task, void *arguments, int count) {
    Loop loop = {task, arguments};
    Team alone = {0, 1};
    if (workers == 1 || !GOMP_parallel) return task(0, &alone, arguments);
    GOMP_parallel(run_share, &loop, workers, 0);
    return 0;
}

__attribute__((visibility("hidden")))
int (*__TVMBackendParallelLaunch)(Task *, void *, int) = launch;
"""
