/* This file implements TF_Status. Every function accepts NULL for a status that nobody will
 * read. */

struct TF_Status {
  TF_Code code;
  char* message;
};

/* Aborts if a small allocation failed. A process that lacks a few bytes cannot report it either. */
static void* or_abort(void* memory) {
  if (memory == NULL) abort();
  return memory;
}

static char* copy_text(const char* text) { return or_abort(strdup(text ? text : "")); }

TF_Status* TF_NewStatus(void) {
  TF_Status* status = or_abort(malloc(sizeof *status));
  *status = (TF_Status){TF_OK, NULL};
  return status;
}

void TF_DeleteStatus(TF_Status* status) {
  if (status) free(status->message);
  free(status);
}

void TF_SetStatus(TF_Status* status, TF_Code code, const char* message) {
  if (status == NULL) return;
  char* old = status->message; /* `message` may point into this, so it is freed last. */
  status->code = (unsigned)code <= TF_UNAUTHENTICATED ? code : TF_UNKNOWN;
  status->message = code == TF_OK ? NULL : copy_text(message);
  free(old);
}

TF_Code TF_GetCode(const TF_Status* status) { return status ? status->code : TF_OK; }

const char* TF_Message(const TF_Status* status) {
  return status && status->message ? status->message : "";
}

/* Resets `status` and returns true, so that a check can end with `return succeed(status)`. */
static bool succeed(TF_Status* status) {
  if (TF_GetCode(status) != TF_OK) TF_SetStatus(status, TF_OK, NULL);
  return true;
}

static char* formatted(const char* format, va_list arguments) {
  char* text;
  return or_abort(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

/* Sets `status` to an error and returns false. */
__attribute__((format(printf, 3, 4))) static bool refuse(TF_Status* status, TF_Code code,
                                                         const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* text = formatted(format, arguments);
  va_end(arguments);
  TF_SetStatus(status, code, text);
  free(text);
  return false;
}

/* Holds the first of the failures that any thread reports, or NULL. */
typedef _Atomic(TF_Status*) FirstFailure;

static void note_failure(FirstFailure* first, TF_Code code, const char* message) {
  if (code == TF_OK) return;
  TF_Status *none = NULL, *failure = TF_NewStatus();
  TF_SetStatus(failure, code, message);
  if (!atomic_compare_exchange_strong(first, &none, failure)) TF_DeleteStatus(failure);
}

/* This holds a shape as text, such as "[2, ?, 3]". A long one is cut short. */
typedef struct {
  char text[160];
} ShapeText;

static ShapeText show_shape(const int64_t* dims, int64_t rank) {
  ShapeText shown = {"["};
  for (int64_t axis = 0; axis < rank; ++axis) {
    char* end = strchr(shown.text, '\0');
    if (axis) end = stpcpy(end, ", ");
    if (end > shown.text + 128) {
      strcpy(end, "...");
      break;
    }
    sprintf(end, dims[axis] < 0 ? "?" : "%" PRId64, dims[axis]);
  }
  strcat(shown.text, "]");
  return shown;
}
