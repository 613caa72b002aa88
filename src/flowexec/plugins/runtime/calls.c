/* The calls in flight.
 *
 * A kernel's context and done pointers are really tickets: the index of a Call, and a serial
 * number. Calls are reused but never freed, so a ticket that is used late is refused, where a
 * pointer would dangle. Only a thread that holds the GIL opens or recycles a call. */

_Static_assert(sizeof(void*) == sizeof(uint64_t), "a ticket needs a 64-bit pointer");

/* A kernel that keeps an input may take it as its state and write to it, so it gets copies of its
 * own. Inputs are shared only with a kernel that has been seen to return without keeping any. */
typedef enum { INPUTS_UNTRIED, INPUTS_BORROWED, INPUTS_KEPT } InputUse;

typedef struct Call {
  _Atomic uint64_t ticket; /* 0 once the call has ended */
  FirstFailure failure;
  const FX_Node* node;
  _Atomic InputUse* input_use; /* its kernel's */
  int64_t step_id;
  TF_Tensor** tensors; /* the inputs, then the outputs */
  uint32_t index, serial;
  struct Call* next_unused;
  /* For an async call: */
  atomic_int events; /* how many of "start has returned" and "done has come" are yet to happen */
  _Atomic int64_t token; /* the host's name for it; 0 for a sync call */
  atomic_int pipe;
} Call;

enum { CALLS_PER_BLOCK = 256, MAX_BLOCKS = 8192 };

static Call* call_blocks[MAX_BLOCKS];
static _Atomic uint32_t calls_made;
static Call* unused_calls;

/* The ticket that this thread used last, which is whom to blame if the thread misbehaves. */
static _Thread_local uint64_t latest_ticket;

static Call* call_at(uint32_t index) {
  return &call_blocks[index / CALLS_PER_BLOCK][index % CALLS_PER_BLOCK];
}

/* A plain assignment would be a full barrier, which a chain of small kernels would feel. */
static uint64_t set_ticket(Call* call, uint64_t ticket) {
  atomic_store_explicit(&call->ticket, ticket, memory_order_release);
  return ticket;
}

/* Any earlier ticket of the call is void from now on. */
static uint64_t renew_ticket(Call* call) {
  if (++call->serial == 0) ++call->serial;
  return set_ticket(call, (uint64_t)call->serial << 32 | call->index);
}

/* NULL if two million are in flight. */
static Call* open_call(void) {
  Call* call = unused_calls;
  if (call) {
    unused_calls = call->next_unused;
  } else {
    uint32_t index = calls_made;
    if (index == CALLS_PER_BLOCK * MAX_BLOCKS) return NULL;
    if (index % CALLS_PER_BLOCK == 0) {
      call_blocks[index / CALLS_PER_BLOCK] = must_have(calloc(CALLS_PER_BLOCK, sizeof(Call)));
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

/* NULL if the call has ended. */
static inline Call* find_call(uint64_t ticket) {
  if (ticket == 0 || (uint32_t)ticket >= calls_made) return NULL;
  Call* call = call_at((uint32_t)ticket);
  return call->ticket == ticket ? call : NULL;
}

/* The same, for a context that the library is using. This thread then counts as working for it. */
static inline Call* call_of(const void* pointer) {
  Call* call = find_call((uintptr_t)pointer);
  if (call) latest_ticket = (uintptr_t)pointer;
  return call;
}

/* True for the first to end the call, and for no one else. */
static bool end_call(Call* call, uint64_t ticket) {
  return atomic_compare_exchange_strong(&call->ticket, &ticket, 0);
}

/* News goes to the host through a pipe, so that no thread of a library ever enters Python, which
 * may be exiting. With a code other than TF_OK, the call has failed but not ended. */
static void tell_host(Call* call, TF_Code code, const char* complaint) {
  struct {
    int64_t token, code;
    Call* call;
    const char* complaint;
  } news = {call->token, code, call, complaint};
  while (write(call->pipe, &news, sizeof news) < 0 && errno == EINTR) continue;
}
