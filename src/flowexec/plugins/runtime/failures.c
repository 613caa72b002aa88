/* This file handles failures that no status can carry: C++ exceptions, failed CHECKs and misused
 * functions. Each one fails the work that its thread is doing, instead of ending the process. */

/* A group is the tasks that one call into the library has scheduled, directly or through other
 * tasks. The pools' lock guards it. */
typedef struct {
  int references, waiters;
  int for_anyone;           /* the number of its TASK_FOR_ANYONE tasks that are queued */
  bool is_stopping;         /* A task has thrown, or the call has. */
  FirstFailure* failure;    /* where the call's failure goes, until the call returns */
  uint64_t ticket;          /* the ticket that was in use when the group was made */
  struct Scheduled* newest; /* the newest of the tasks that have not ended */
} Group;

/* A guard stands for one call into the library's own code, or for one task of such a call. */
typedef struct {
  FirstFailure* failure; /* NULL in a destructor, which cannot report and must not throw */
  Group* group;          /* NULL until it has tasks */
  int depth;             /* 0 for a call, and for a task one more than its scheduler's */
  bool is_task;          /* A task may outlive its call, so it does not use `failure`. */
  uint64_t ticket;       /* for a task, the ticket in use when it was scheduled */
} Guard;

static _Thread_local Guard* innermost_guard;
static FirstFailure load_failure;

/* The lock must be held. */
static void release_group(Group* group) {
  if (--group->references == 0) free(group);
}

static void leave_group(void* pointer) {
  Group* group = pointer;
  lock_pools();
  group->failure = NULL;
  release_group(group);
  unlock_pools();
}

/* Calls `body` with `guard` as this thread's innermost guard. Returns false if it threw. */
static bool call_under(Guard* guard, void (*body)(void*), void* data) {
  Guard* outer = innermost_guard;
  innermost_guard = guard;
  bool returned = true;
  if (FX_CallCatching) {
    returned = FX_CallCatching(body, data);
  } else {
    body(data);
  }
  innermost_guard = outer;
  return returned;
}

/* Calls the library's code, with its failures going to `failure`. Returns false if it threw. */
static bool guarded(FirstFailure* failure, void (*body)(void*), void* data) {
  Guard guard = {.failure = failure};
  bool returned = call_under(&guard, body, data);
  if (guard.group) leave_group(guard.group);
  return returned;
}

/* Returns whether this is a *helper*: a thread that the kernel started, or one that is running a
 * task. A helper may be working for another call than the one whose context it used last. */
static bool is_helper(void) { return innermost_guard == NULL || innermost_guard->is_task; }

/* Fails a call from a thread other than the one that is running it. */
static void fail_call(Call* call, TF_Code code, const char* message) {
  note_failure(&call->failure, code, message);
  /* An async call's done may now never come, so the host is notified at once. The host reads the
   * text later, so it is never freed. */
  if (call->token) notify_host(call, code, copy_text(message));
}

/* Fails the call into the library that scheduled this task. Returns where the failure went, or NULL
 * if that call has returned. */
static FirstFailure* fail_scheduling_call(const Guard* task, TF_Code code, const char* message) {
  lock_pools();
  FirstFailure* failure = task->group->failure;
  if (failure) note_failure(failure, code, message);
  unlock_pools();
  return failure;
}

/* Fails the load or the call that this thread is working for.
 *
 * A helper that has used no live context could be working for any call, so all of them fail. The
 * exception is a task that has used only the context of its own call, which has ended: that task is
 * merely late. */
static void fail_current_work(TF_Code code, const char* message) {
  const Guard* guard = innermost_guard;
  if (!is_helper() && guard->failure) {
    note_failure(guard->failure, code, message);
    return;
  }
  if (!is_loaded) {
    note_failure(&load_failure, code, message);
    return;
  }
  FirstFailure* blamed =
      guard && guard->is_task ? fail_scheduling_call(guard, code, message) : NULL;
  Call* latest = is_helper() ? find_call(latest_ticket) : NULL;
  if (latest && (blamed == NULL || blamed == &latest->failure)) {
    fail_call(latest, code, message);
  }
  if (latest || blamed) return;
  fprintf(stderr, "flowexec: in a library of C or C++ ops: %s\n", message);
  const bool is_late = guard && guard->ticket && guard->ticket == latest_ticket;
  for (uint32_t index = 0; is_helper() && !is_late && index < calls_made; ++index) {
    if (call_at(index)->ticket) fail_call(call_at(index), code, message);
  }
}

__attribute__((format(printf, 2, 3))) static void misuse(TF_Code code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* text = formatted(format, arguments);
  va_end(arguments);
  fail_current_work(code, text);
  free(text);
}

void FX_ReportException(TF_Code code, const char* what) {
  misuse(code, "a C++ exception: %s", what ? what : "");
}

void FX_NoteEigenUse(bool is_used) {
  static bool has_seen[2];
  has_seen[is_used] = true;
  if (!has_seen[!is_used]) return;
  misuse(TF_FAILED_PRECONDITION,
         "only some of its C++ sources were compiled with `--cflags --eigen`; use it for all");
}
