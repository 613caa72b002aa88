/* This file runs a kernel's work on other threads: scheduled tasks, waits, and parallel loops.
 *
 * Tasks usually refer to the stack of the code that scheduled them, and one that throws never
 * signals that it is done. So an exception *stops* its group: each wait in the group gives up, and
 * throws in turn. No stack is unwound until the deeper tasks have ended or been dropped, so the
 * deepest end first. */

typedef struct Scheduled {
  Task task;
  struct Scheduled *older, *newer; /* in its group */
  Guard guard;
  FX_Closure closure;
} Scheduled;

/* These are the pool that this thread belongs to, and its number there. */
static _Thread_local const FX_Pool* own_pool;
static _Thread_local int own_id;
/* This says whether the thread is counted in `threading->busy`. */
static _Thread_local bool is_busy;

int FX_CurrentThreadId(const FX_Pool* pool) { return pool == own_pool ? own_id : -1; }

/* Counts this thread as busy or not, and returns its previous state. The lock must be held. */
static bool set_busy(bool now) {
  bool before = is_busy;
  is_busy = now;
  threading->busy->plugins += now - before;
  return before;
}

/* Lets a queued task have this thread's core, and returns whether the thread was busy. The lock
 * must be held. */
static bool give_up_core(void) {
  bool was_busy = set_busy(false);
  if (was_busy) wake_a_thread(&threading->pool);
  return was_busy;
}

/* ---- Groups ---- */

static Group* new_group(FirstFailure* failure) {
  Group* group = or_abort(malloc(sizeof *group));
  *group = (Group){.references = 1, .failure = failure, .ticket = latest_ticket};
  return group;
}

/* A thread that a kernel started has no guard, so it keeps its group here. */
static pthread_key_t group_key;

static void make_group_key(void) {
  if (pthread_key_create(&group_key, leave_group)) abort();
}

/* Returns this thread's guard, giving it a group if it has none. The lock must not be held. */
static Guard current_guard(void) {
  Guard* guard = innermost_guard;
  if (guard) {
    if (guard->group == NULL) guard->group = new_group(guard->failure);
    return *guard;
  }
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_group_key);
  Group* group = pthread_getspecific(group_key);
  /* A failure in the work for one call must not stop the work for the next. */
  if (group == NULL || (group->ticket != latest_ticket && group->is_stopping)) {
    if (group) leave_group(group);
    pthread_setspecific(group_key, group = new_group(NULL));
  }
  group->ticket = latest_ticket;
  return (Guard){.group = group, .is_task = true};
}

/* ---- Scheduled tasks ---- */

/* Runs a task that has left its queue, or if it `is_dropped` only destroys its closure. The lock
 * must be held. */
static void finish_task(Scheduled* self, bool is_dropped) {
  Group* group = self->guard.group;
  const uint64_t outer_ticket = latest_ticket;
  group->for_anyone -= self->task.kind == TASK_FOR_ANYONE;
  const bool was_busy = set_busy(is_shared(self->task.pool));
  unlock_pools();
  latest_ticket = self->guard.ticket;
  if (!is_dropped) call_under(&self->guard, self->closure.run, self->closure.data);
  call_under(&self->guard, self->closure.destroy, self->closure.data);
  latest_ticket = outer_ticket;
  lock_pools();
  set_busy(was_busy);
  if (self->older) self->older->newer = self->newer;
  *(self->newer ? &self->newer->older : &group->newest) = self->older;
  if (group->waiters) announce_change();
  release_group(group);
  free(self);
}

static void run_scheduled(Task* task, int thread_id) {
  own_pool = task->pool, own_id = thread_id;
  finish_task((Scheduled*)task, false);
}

bool FX_Schedule(FX_Pool* pool, FX_Closure closure, FX_TaskUse use) {
  if (threading == &before_loading) return false;
  const bool is_detached = use == FX_DETACHED;
  const Guard scheduler = is_detached ? (Guard){.group = new_group(NULL)} : current_guard();
  Group* group = scheduler.group;
  const TaskKind kind = use == FX_FOR_ANYONE && is_shared(pool) ? TASK_FOR_ANYONE : TASK_FOR_POOL;
  lock_pools();
  restart_if_forked(pool);
  const bool can_run = pool->threads || add_thread(pool) || kind == TASK_FOR_ANYONE;
  if (can_run) {
    Scheduled* self = or_abort(malloc(sizeof *self));
    *self = (Scheduled){
        .task = {.pool = pool, .kind = kind, .waiters = &group->waiters, .run = run_scheduled},
        .older = group->newest,
        .guard = {NULL, group, scheduler.depth + 1, true, is_detached ? 0 : latest_ticket},
        .closure = closure,
    };
    if (group->newest) group->newest->newer = self;
    group->newest = self;
    ++group->references;
    group->for_anyone += kind == TASK_FOR_ANYONE;
    enqueue(&self->task);
    if (group->waiters) announce_change();
  }
  if (is_detached) release_group(group);
  unlock_pools();
  return can_run;
}

/* ---- Waiting ---- */

/* Returns a task deeper than `guard` that is queued or running, as `is_queued` asks, or NULL. */
static Scheduled* deeper_task(const Guard* guard, bool is_queued) {
  Scheduled* other = guard->group->newest;
  while (other && (other->guard.depth <= guard->depth || other->task.is_queued != is_queued)) {
    other = other->older;
  }
  return other;
}

/* Returns a task of its own that a waiting thread may run, or NULL. Running those itself means that
 * it never depends on a pool that is full. */
static Scheduled* task_to_help_with(const Guard* guard) {
  if (guard->group->for_anyone == 0 && own_pool == NULL) return NULL;
  if (!has_free_core() && deeper_task(guard, false)) return NULL;
  for (Scheduled* other = guard->group->newest; other; other = other->older) {
    const Task* task = &other->task;
    const bool is_allowed = task->kind == TASK_FOR_ANYONE || task->pool == own_pool;
    if (task->is_queued && is_allowed && other->guard.depth > guard->depth) return other;
  }
  return NULL;
}

/* Drops the queued tasks that are deeper than `guard`, and waits for the running ones. The lock
 * must be held. */
static void stop_group(const Guard* guard) {
  guard->group->is_stopping = true;
  announce_change();
  ++guard->group->waiters;
  for (Scheduled* queued; (queued = deeper_task(guard, true)) || deeper_task(guard, false);) {
    if (queued) {
      dequeue(&queued->task);
      finish_task(queued, true);
    } else {
      await_change();
    }
  }
  --guard->group->waiters;
}

static bool is_reached(const int64_t* count) {
  return __atomic_load_n(count, __ATOMIC_ACQUIRE) <= 0;
}

bool FX_WaitForZero(const int64_t* count) {
  if (is_reached(count)) return true;
  const Guard guard = current_guard();
  lock_pools();
  const bool was_busy = give_up_core();
  ++guard.group->waiters;
  while (!is_reached(count) && !guard.group->is_stopping) {
    Scheduled* other = task_to_help_with(&guard);
    if (other) {
      dequeue(&other->task);
      finish_task(other, false);
    } else {
      await_change();
    }
  }
  --guard.group->waiters;
  const bool has_succeeded = is_reached(count);
  if (!has_succeeded) stop_group(&guard);
  set_busy(was_busy);
  unlock_pools();
  return has_succeeded;
}

/* Tasks that have outlived their call serve later calls, so there one task's failure does not stop
 * the rest. */
bool FX_IsStopping(void) {
  const Group* group = innermost_guard ? innermost_guard->group : NULL;
  if (group == NULL) return false;
  lock_pools();
  const bool is_stopping = group->is_stopping && (group->failure || find_call(group->ticket));
  unlock_pools();
  return is_stopping;
}

bool FX_CountDown(int64_t* count) {
  /* The waiter may free the count as soon as it is zero. */
  if (__atomic_sub_fetch(count, 1, __ATOMIC_ACQ_REL) != 0) return false;
  lock_pools();
  announce_change();
  unlock_pools();
  return true;
}

/* ---- Exceptions ----
 *
 * Tasks must end before the stack that they refer to is unwound, and a `catch` runs only after
 * that. But an exception first looks for its handler, with the stack intact, and asks each frame's
 * personality routine on the way (the Itanium C++ ABI, "Base ABI"). FX_CallJoiningTasks has
 * stop_tasks_on_exception as its routine, and sits just inside the `try` of FX_CallCatching. */

static void stop_own_tasks(void) {
  if (innermost_guard == NULL || innermost_guard->group == NULL) return;
  lock_pools();
  stop_group(innermost_guard);
  unlock_pools();
}

__attribute__((used)) static _Unwind_Reason_Code stop_tasks_on_exception(int version,
                                                                         _Unwind_Action phase) {
  (void)version;
  if (phase & _UA_SEARCH_PHASE) stop_own_tasks();
  return _URC_CONTINUE_UNWIND;
}

__attribute__((noinline)) void FX_CallJoiningTasks(void (*body)(void*), void* data) {
  body(data);
  /* 0x1b encodes a 4-byte address relative to the table. As this comes last, it also prevents a
   * tail call. */
  __asm__ volatile(".cfi_personality 0x1b, stop_tasks_on_exception");
}

bool FX_Abandon(void) {
  stop_own_tasks(); /* The kernel's own handler may catch the exception before ours. */
  if (innermost_guard) return innermost_guard->is_task || innermost_guard->failure != NULL;
  /* The main thread is here only if it is running static destructors. */
  if (is_loaded && syscall(SYS_gettid) != getpid()) pthread_exit(NULL);
  return false;
}

bool FX_Fatal(TF_Code code, const char* message) {
  fail_current_work(code, message);
  return FX_Abandon();
}

/* ---- Parallel loops ---- */

typedef struct {
  void (*body)(void* data, int64_t block, int worker);
  void* data;
  int64_t blocks;
  _Atomic int64_t next_block;
  atomic_bool has_failed;
  Guard guard;
  uint64_t ticket;
  int offers; /* the number of offers that are queued or running */
} Loop;

typedef struct {
  Task task;
  Loop* loop;
  int worker;
} Offer;

/* Runs blocks of a loop until none is left or one has failed. */
static void take_blocks(void* pointer) {
  const Offer* offer = pointer;
  Loop* loop = offer->loop;
  for (int64_t block; !loop->has_failed && (block = loop->next_block++) < loop->blocks;) {
    loop->body(loop->data, block, offer->worker);
  }
}

/* The lock must be held. */
static void join_loop(Offer* offer) {
  Loop* loop = offer->loop;
  Guard guard = loop->guard;
  const bool was_busy = set_busy(true);
  unlock_pools();
  latest_ticket = loop->ticket;
  if (!call_under(&guard, take_blocks, offer)) loop->has_failed = true;
  lock_pools();
  set_busy(was_busy);
}

static void run_offer(Task* task, int thread_id) {
  own_pool = task->pool, own_id = thread_id;
  Offer* offer = (Offer*)task;
  join_loop(offer);
  if (--offer->loop->offers == 0) announce_change();
}

/* The caller takes blocks like any other thread, and then waits only for the offers that have
 * begun. */
bool FX_ParallelFor(FX_Pool* pool, int64_t blocks, int workers, void (*body)(void*, int64_t, int),
                    void* data) {
  Loop loop = {body, data, blocks, 0, false, current_guard(), latest_ticket, workers - 1};
  Offer* offers = or_abort(calloc((size_t)workers, sizeof *offers));
  lock_pools();
  restart_if_forked(pool);
  for (int worker = 0; worker < workers; ++worker) {
    offers[worker] = (Offer){{.pool = pool, .kind = TASK_OPTIONAL, .run = run_offer}, &loop, worker};
    if (worker) enqueue(&offers[worker].task);
  }
  join_loop(&offers[0]);
  for (int worker = 1; worker < workers; ++worker) {
    if (offers[worker].task.is_queued) dequeue(&offers[worker].task), --loop.offers;
  }
  wake_a_thread(&threading->pool);
  while (loop.offers) await_change();
  unlock_pools();
  free(offers);
  return !loop.has_failed;
}
