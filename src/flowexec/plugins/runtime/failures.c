/* Failures that no status can carry: C++ exceptions, failed CHECKs and misused functions. Each is
 * pinned on whatever its thread is doing, so that it fails that and not the process. */

/* The tasks that one call into the library has scheduled, and those that they have. The pools' lock
 * guards it. */
typedef struct {
  int references, waiters;
  int for_anyone;           /* how many of its tasks of that kind are queued */
  bool is_stopping;         /* One of them has thrown, or the call has. */
  FirstFailure* failure;    /* the call's, until it returns */
  uint64_t ticket;          /* of the context that was in use when the group was made */
  struct Scheduled* newest; /* of those that have not ended */
} Group;

/* One call into the library's own code, or one task of such a call. */
typedef struct {
  FirstFailure* failure; /* NULL in a destructor, which has no one to tell and must not throw */
  Group* group;          /* NULL until it has tasks */
  int depth;             /* 0 for a call; a task's is one more than that of what scheduled it */
  bool is_task;          /* Then `failure` is unused, as a task may outlive its call. */
  uint64_t ticket;       /* of a task: that of the context in use when it was scheduled */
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

/* False if `body` threw. */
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

/* False if `body` threw. */
static bool guarded(FirstFailure* failure, void (*body)(void*), void* data) {
  Guard guard = {.failure = failure};
  bool returned = call_under(&guard, body, data);
  if (guard.group) leave_group(guard.group);
  return returned;
}

/* Whether this thread may be working for another call than the one whose context it used last. */
static bool is_helper(void) { return innermost_guard == NULL || innermost_guard->is_task; }

static void fail_from_afar(Call* call, TF_Code code, const char* message) {
  note_failure(&call->failure, code, message);
  /* Its done may now never come. The host reads the text later, so it is never freed. */
  if (call->token) tell_host(call, code, copy_text(message));
}

/* Fails the call into the library that scheduled this task. Gives where the failure went, or NULL
 * if that call has returned. */
static FirstFailure* blame_scheduler(const Guard* task, TF_Code code, const char* message) {
  lock_pools();
  FirstFailure* failure = task->group->failure;
  if (failure) note_failure(failure, code, message);
  unlock_pools();
  return failure;
}

/* A thread that has used no live context could be working for any call, so all of them fail.
 * But a task that has used only the context of its own call, which has ended, is merely late. */
static void blame_this_thread(TF_Code code, const char* message) {
  const Guard* guard = innermost_guard;
  if (!is_helper() && guard->failure) {
    note_failure(guard->failure, code, message);
    return;
  }
  if (!is_loaded) {
    note_failure(&load_failure, code, message);
    return;
  }
  FirstFailure* blamed = guard && guard->is_task ? blame_scheduler(guard, code, message) : NULL;
  Call* latest = is_helper() ? find_call(latest_ticket) : NULL;
  if (latest && (blamed == NULL || blamed == &latest->failure)) {
    fail_from_afar(latest, code, message);
  }
  if (latest || blamed) return;
  fprintf(stderr, "flowexec: in a native op library: %s\n", message);
  const bool is_late = guard && guard->ticket && guard->ticket == latest_ticket;
  for (uint32_t index = 0; is_helper() && !is_late && index < calls_made; ++index) {
    if (call_at(index)->ticket) fail_from_afar(call_at(index), code, message);
  }
}

__attribute__((format(printf, 2, 3))) static void misuse(TF_Code code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* text = formatted(format, arguments);
  va_end(arguments);
  blame_this_thread(code, text);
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
