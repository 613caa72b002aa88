// The threads of one CUDA block as coroutines, each of which runs until its next barrier.

#include <ucontext.h>

enum { MOST_THREADS = 256, STACK_BYTES = 1 << 16 };

// These switch stacks with no system call, unlike swapcontext, which only starts each coroutine.
typedef void* Place[5];
static Place scheduler, places[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static void (*kernel)(void);
static unsigned current, started, ended;

__attribute__((noinline)) static void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void switch_to(Place to, Place from) {
    if (!__builtin_setjmp(from)) jump(to);
}

void barrier(void) { switch_to(scheduler, places[current]); }

static void serve(void) {
    for (;;) {
        barrier();
        kernel();
        ++ended;
    }
}

__attribute__((noinline)) static void start(void) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[current], .ss_size = STACK_BYTES};
    makecontext(&context, serve, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Returns 0 unless all the threads end together. They take their turns in either order, block by
// block, so that a missing barrier spoils a result whichever thread it would have held back.
int run_together(void (*run_thread)(void), unsigned threads, unsigned* thread_index) {
    static int is_reversed;
    for (; started < threads; ++started) current = started, start();
    kernel = run_thread, ended = 0, is_reversed = !is_reversed;
    while (!ended) {
        for (unsigned i = 0; i < threads; ++i) {
            *thread_index = current = is_reversed ? threads - 1 - i : i;
            switch_to(places[current], scheduler);
        }
    }
    started *= ended == threads;
    return ended == threads;
}
