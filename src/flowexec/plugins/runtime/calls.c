/* This file keeps the table of calls in flight.
 *
 * A kernel's context and done pointers are really *tickets*: the index of a Call, and a serial
 * number. Calls are reused but never freed, so a ticket that is used late is refused, where a
 * pointer would dangle. Only a thread that holds the GIL opens or recycles a call. */

_Static_assert(sizeof(void*) == sizeof(uint64_t), "a ticket needs a 64-bit pointer");

/* A kernel that keeps an input may take it as its state and write to it, so it gets copies of its
 * own. Inputs are shared only with a kernel that has been seen to return without keeping any. */
typedef enum { INPUTS_UNTRIED, INPUTS_SHARED, INPUTS_KEPT } InputUse;

typedef struct Call {
  _Atomic uint64_t ticket; /* 0 once the call has ended */
  FirstFailure failure;
  const FX_Node* node;
  _Atomic InputUse* input_use; /* This points into the call's kernel. */
  int64_t step_id;
  TF_Tensor** tensors; /* the inputs, then the outputs */
  uint32_t index, serial;
  struct Call* next_unused;
  /* Only an async call uses the rest. */
  atomic_int events; /* This counts down from 2, as `start` returns and as `done` is called. */
  _Atomic int64_t token; /* the host's id for the call, or 0 for a sync call */
  atomic_int pipe;
} Call;

enum { CALLS_PER_BLOCK = 256, MAX_BLOCKS = 8192 };

static Call* call_blocks[MAX_BLOCKS];
static _Atomic uint32_t calls_made;
static Call* unused_calls;

/* This is the ticket that the thread used last. A failure on the thread is charged to that call. */
static _Thread_local uint64_t latest_ticket;

static Call* call_at(uint32_t index) {
  return &call_blocks[index / CALLS_PER_BLOCK][index % CALLS_PER_BLOCK];
}

/* A plain assignment would be a full barrier, which measurably slows a chain of small kernels. */
static uint64_t set_ticket(Call* call, uint64_t ticket) {
  atomic_store_explicit(&call->ticket, ticket, memory_order_release);
  return ticket;
}

/* Gives the call a new ticket, which invalidates every earlier one. */
static uint64_t renew_ticket(Call* call) {
  if (++call->serial == 0) ++call->serial;
  return set_ticket(call, (uint64_t)call->serial << 32 | call->index);
}

/* Returns an unused call, or NULL if two million are in flight. */
static Call* open_call(void) {
  Call* call = unused_calls;
  if (call) {
    unused_calls = call->next_unused;
  } else {
    uint32_t index = calls_made;
    if (index == CALLS_PER_BLOCK * MAX_BLOCKS) return NULL;
    if (index % CALLS_PER_BLOCK == 0) {
      call_blocks[index / CALLS_PER_BLOCK] = or_abort(calloc(CALLS_PER_BLOCK, sizeof(Call)));
    }
    call = call_at(index);
    call->index = index;
    ++calls_made;
  }
  TF_DeleteStatus(atomic_exchange(&call->failure, NULL));
  call->token = 0;
  renew_ticket(call);
  return call;
}

static void recycle_call(Call* call) {
  call->ticket = 0;
  call->next_unused = unused_calls;
  unused_calls = call;
}

/* Returns the call that has `ticket`, or NULL if it has ended. */
static inline Call* find_call(uint64_t ticket) {
  if (ticket == 0 || (uint32_t)ticket >= calls_made) return NULL;
  Call* call = call_at((uint32_t)ticket);
  return call->ticket == ticket ? call : NULL;
}

/* Returns the call of a context that the library is using, or NULL if it has ended. This thread
 * then counts as working for that call. */
static inline Call* call_of(const void* pointer) {
  Call* call = find_call((uintptr_t)pointer);
  if (call) latest_ticket = (uintptr_t)pointer;
  return call;
}

/* Ends the call, and returns true only to the first thread that does so. */
static bool end_call(Call* call, uint64_t ticket) {
  return atomic_compare_exchange_strong(&call->ticket, &ticket, 0);
}

/* Sends a completion to the host. It goes through a pipe so that no thread of a library ever enters
 * Python, which may be exiting. A code other than TF_OK means that the call has failed but not
 * ended. */
static void notify_host(Call* call, TF_Code code, const char* message) {
  struct {
    int64_t token, code;
    Call* call;
    const char* message;
  } completion = {call->token, code, call, message};
  while (write(call->pipe, &completion, sizeof completion) < 0 && errno == EINTR) continue;
}
