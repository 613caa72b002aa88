/* This file has the thread pools: the one that all libraries share, and those that kernels make.
 *
 * The shared pool has at most as many threads as the process's budget. One of them starts a task
 * only while fewer threads than that are computing, here and in compiled code together.
 *
 * Each library runs its own copy of this code on the same memory, so these structs are part of the
 * ABI. One lock guards all of them. */

typedef enum {
  TASK_FOR_POOL,   /* from Schedule: only a thread of its pool may run it */
  TASK_FOR_ANYONE, /* from Eigen: a thread that waits for it may run it too */
  TASK_OPTIONAL,   /* an offer to join a loop, which is withdrawn when the loop ends */
} TaskKind;

typedef struct Task {
  struct Task *previous, *next; /* in its pool's queue */
  FX_Pool* pool;
  TaskKind kind;
  bool is_queued;
  int64_t queued_at;   /* in milliseconds */
  const int* waiters;  /* how many threads wait for it, and would run it themselves */
  /* `run` is called with the lock held, and releases it while the task runs. It may free the
   * task. */
  void (*run)(struct Task*, int thread_id);
} Task;

struct FX_Pool {
  int64_t limit; /* the most threads that it may have */
  int threads, idle, next_id;
  bool is_closing;
  pid_t process; /* for a kernel's own pool, the process that has its threads */
  Task *first, *last;
  pthread_cond_t has_work;
};

/* core/system/cores.py owns this struct. The runtime changes only `plugins`, under the lock. */
typedef struct {
  _Atomic int64_t compiled, plugins;
} BusyThreads;

/* The host sets `busy` and `pool.limit` and zeroes the rest, which it zeroes again after a fork. */
typedef struct {
  BusyThreads* busy;
  FX_Pool pool;
  pthread_mutex_t lock;
  pthread_cond_t has_changed; /* for the threads that wait for tasks */
} Threading;

/* Under some linkers, a library's initialisers run before the host has passed the shared state.
 * They see this stand-in, which has a budget of one thread and can schedule nothing. */
static Threading before_loading = {&(BusyThreads){0}, {.limit = 1}, PTHREAD_MUTEX_INITIALIZER,
                                   PTHREAD_COND_INITIALIZER};
static Threading* threading = &before_loading;

/* Compiled code does not signal when it ends, so a task that has to wait for a core is polled. */
enum { POLL_MILLISECONDS = 5, STARVED_MILLISECONDS = 50 };

static void lock_pools(void) { pthread_mutex_lock(&threading->lock); }

static void unlock_pools(void) { pthread_mutex_unlock(&threading->lock); }

static void announce_change(void) { pthread_cond_broadcast(&threading->has_changed); }

static void await_change(void) { pthread_cond_wait(&threading->has_changed, &threading->lock); }

static int64_t milliseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool is_shared(const FX_Pool* pool) { return pool == &threading->pool; }

static bool has_free_core(void) {
  return threading->busy->compiled + threading->busy->plugins < threading->pool.limit;
}

static void dequeue(Task* task) {
  *(task->previous ? &task->previous->next : &task->pool->first) = task->next;
  *(task->next ? &task->next->previous : &task->pool->last) = task->previous;
  task->is_queued = false;
}

/* Returns the task that an idle thread should start now, or NULL.
 *
 * Callers may fill the budget for ever, or wait for a task in a way that cannot be seen from here.
 * So one thread may exceed the budget, for a starved task that no other thread would run. */
static Task* task_to_start(const FX_Pool* pool) {
  if (!is_shared(pool) || has_free_core()) return pool->first;
  if (pool->idle < pool->threads) return NULL;
  int64_t long_ago = milliseconds(CLOCK_MONOTONIC) - STARVED_MILLISECONDS;
  for (Task* task = pool->first; task && task->queued_at <= long_ago; task = task->next) {
    if (task->kind == TASK_FOR_POOL || (task->kind == TASK_FOR_ANYONE && !*task->waiters)) {
      return task;
    }
  }
  return NULL;
}

static void* serve_pool(void* pointer);

/* Starts a thread if the pool may have another. The thread counts as idle at once, so that a second
 * is not started for the same task. */
static bool add_thread(FX_Pool* pool) {
  pthread_t thread;
  if (pool->threads == pool->limit || pthread_create(&thread, NULL, serve_pool, pool)) return false;
  pthread_setname_np(thread, "flowexec-ops");
  pthread_detach(thread);
  ++pool->threads, ++pool->idle;
  return true;
}

static void wake_a_thread(FX_Pool* pool) {
  if (pool->first == NULL) return;
  if (pool->idle) {
    pthread_cond_signal(&pool->has_work);
  } else {
    add_thread(pool);
  }
}

static void await_work(FX_Pool* pool) {
  if (pool->first == NULL) {
    pthread_cond_wait(&pool->has_work, &threading->lock);
    return;
  }
  int64_t end = milliseconds(CLOCK_REALTIME) + POLL_MILLISECONDS;
  struct timespec deadline = {end / 1000, end % 1000 * 1000000};
  pthread_cond_timedwait(&pool->has_work, &threading->lock, &deadline);
}

static void* serve_pool(void* pointer) {
  FX_Pool* pool = pointer;
  lock_pools();
  const int id = pool->next_id++;
  while (pool->first || !pool->is_closing) {
    Task* task = task_to_start(pool);
    if (task == NULL) {
      await_work(pool);
      continue;
    }
    dequeue(task);
    --pool->idle;
    wake_a_thread(pool);
    task->run(task, id);
    ++pool->idle;
  }
  --pool->threads, --pool->idle;
  announce_change();
  unlock_pools();
  return NULL;
}

static void enqueue(Task* task) {
  FX_Pool* pool = task->pool;
  task->is_queued = true;
  task->queued_at = milliseconds(CLOCK_MONOTONIC);
  task->previous = pool->last;
  task->next = NULL;
  *(pool->last ? &pool->last->next : &pool->first) = task;
  pool->last = task;
  wake_a_thread(pool);
}

/* ---- What the C++ layer sees ---- */

FX_Pool* FX_SharedPool(void) { return &threading->pool; }

int FX_PoolSize(const FX_Pool* pool) { return (int)pool->limit; }

FX_Pool* FX_NewPool(int threads) {
  FX_Pool* pool = or_abort(malloc(sizeof *pool));
  *pool = (FX_Pool){.limit = threads, .process = getpid()};
  return pool;
}

/* Empties a kernel's own pool in a forked child, since threads do not survive a fork. */
static void restart_if_forked(FX_Pool* pool) {
  if (is_shared(pool) || pool->process == getpid()) return;
  *pool = (FX_Pool){.limit = pool->limit, .process = getpid()};
}

void FX_DeletePool(FX_Pool* pool) {
  lock_pools();
  restart_if_forked(pool);
  pool->is_closing = true;
  pthread_cond_broadcast(&pool->has_work);
  while (pool->threads) await_change();
  unlock_pools();
  free(pool);
}
