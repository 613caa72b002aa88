/* Failures that no status can carry: C++ exceptions, failed CHECKs and misused functions. Each is
 * pinned on whatever its thread is doing, so that it fails that and not the process. */

/* One call into the library's own code. */
typedef struct {
  FirstFailure* failure; /* NULL in a destructor, which has no one to tell and must not throw */
} Guard;

static _Thread_local Guard* innermost_guard;
static FirstFailure load_failure;

/* False if `body` threw. */
static bool guarded(FirstFailure* failure, void (*body)(void*), void* data) {
  Guard guard = {failure}, *outer = innermost_guard;
  innermost_guard = &guard;
  bool returned = true;
  if (FX_CallCatching) {
    returned = FX_CallCatching(body, data);
  } else {
    body(data);
  }
  innermost_guard = outer;
  return returned;
}

static void fail_from_afar(Call* call, TF_Code code, const char* message) {
  note_failure(&call->failure, code, message);
  /* Its done may now never come. The host reads the text later, so it is never freed. */
  if (call->token) tell_host(call, code, copy_text(message));
}

/* A thread that has used no live context could be working for any call, so all of them fail. */
static void blame_this_thread(TF_Code code, const char* message) {
  Call* latest;
  if (innermost_guard && innermost_guard->failure) {
    note_failure(innermost_guard->failure, code, message);
    return;
  }
  if (!is_loaded) {
    note_failure(&load_failure, code, message);
    return;
  }
  if (!innermost_guard && (latest = call_of((void*)(uintptr_t)latest_ticket))) {
    fail_from_afar(latest, code, message);
    return;
  }
  fprintf(stderr, "flowexec: in a native op library: %s\n", message);
  for (uint32_t index = 0; !innermost_guard && index < calls_made; ++index) {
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

bool FX_Fatal(TF_Code code, const char* message) {
  blame_this_thread(code, message);
  if (innermost_guard) return innermost_guard->failure != NULL;
  /* The main thread is here only if it is running static destructors. */
  if (is_loaded && syscall(SYS_gettid) != getpid()) pthread_exit(NULL);
  return false;
}
