/* This file has the builders of ops and kernels. Registering only records a builder. The host
 * reads and checks them all once the library is initialised, so that it can accept all of them
 * or none. */

typedef struct Entry {
  struct Entry* next;
  const char* key;
  char* text;
  int64_t number;
} Entry;

/* The host reads the fields up to `start`. Both lists have their newest item first. */
typedef struct Registration {
  struct Registration* next;
  char* op;
  char* device; /* NULL if this defines the op */
  Entry* entries;
  void (*infer)(TF_ShapeInferenceContext*, TF_Status*);
  void (*start)(void*, TF_OpKernelContext*, TF_AsyncOpKernelDoneCallback*);
  void (*compute)(void*, TF_OpKernelContext*);
  void* (*create)(TF_OpKernelConstruction*);
  void (*destroy)(void*);
  void* shape_state;
} Registration;

static Registration* registrations;
static const Registration* registered_statically; /* the list as it was before TF_InitKernel */
static atomic_bool is_loaded;

static void* new_builder(const char* op, Registration fields) {
  Registration* builder = or_abort(malloc(sizeof *builder));
  *builder = fields;
  builder->op = copy_text(op);
  return builder;
}

static void delete_builder(void* pointer) {
  Registration* builder = pointer;
  if (builder == NULL) return;
  for (Entry* entry; (entry = builder->entries); free(entry)) {
    builder->entries = entry->next;
    free(entry->text);
  }
  free(builder->op);
  free(builder->device);
  free(builder);
}

static void add_entry(void* pointer, const char* key, const char* text, int64_t number) {
  Registration* builder = pointer;
  Entry* entry = or_abort(malloc(sizeof *entry));
  *entry = (Entry){builder->entries, key, copy_text(text), number};
  builder->entries = entry;
}

static bool same_entries(const Entry* a, const Entry* b) {
  for (; a && b; a = a->next, b = b->next) {
    if (strcmp(a->key, b->key) || strcmp(a->text, b->text) || a->number != b->number) return false;
  }
  return a == b;
}

/* Returns whether a static initialiser has registered this kernel already. tf.load_op_library never
 * calls TF_InitKernel, so a library may call that from an initialiser, and then it runs twice. */
static bool repeats_a_kernel(const Registration* fresh) {
  for (const Registration* old = registered_statically; old; old = old->next) {
    if (old->device && fresh->device && !strcmp(old->device, fresh->device) &&
        !strcmp(old->op, fresh->op) && old->create == fresh->create && old->start == fresh->start &&
        old->compute == fresh->compute && same_entries(old->entries, fresh->entries)) {
      return true;
    }
  }
  return false;
}

static void record(void* pointer, TF_Status* status) {
  Registration* builder = pointer;
  if (builder == NULL) {
    refuse(status, TF_INVALID_ARGUMENT, "the builder is NULL");
  } else if (is_loaded) {
    refuse(status, TF_FAILED_PRECONDITION, "register in a static initialiser or TF_InitKernel");
    delete_builder(builder);
  } else if (repeats_a_kernel(builder)) {
    delete_builder(builder);
    succeed(status);
  } else {
    builder->next = registrations;
    registrations = builder;
    succeed(status);
  }
}

/* ---- Kernels ---- */

/* In kernels.h, these names stand for wrappers of the functions here. */
#undef TF_NewKernelBuilder
#undef TF_NewAsyncKernelBuilder

TF_KernelBuilder* TF_NewKernelBuilder(const char* op, const char* device,
                                      void* (*create)(TF_OpKernelConstruction*),
                                      void (*compute)(void*, TF_OpKernelContext*),
                                      void (*destroy)(void*)) {
  return new_builder(op, (Registration){.device = copy_text(device), .create = create,
                                        .compute = compute, .destroy = destroy});
}

TF_KernelBuilder* TF_NewAsyncKernelBuilder(
    const char* op, const char* device, void* (*create)(TF_OpKernelConstruction*),
    void (*start)(void*, TF_OpKernelContext*, TF_AsyncOpKernelDoneCallback*),
    void (*destroy)(void*)) {
  return new_builder(op, (Registration){.device = copy_text(device), .create = create,
                                        .start = start, .destroy = destroy});
}

void FX_AllowTypes(TF_KernelBuilder* builder, const char* attr, uint64_t dtypes) {
  add_entry(builder, "constraint", attr, (int64_t)dtypes);
}

void TF_KernelBuilder_TypeConstraint(TF_KernelBuilder* builder, const char* attr,
                                     TF_DataType dtype, TF_Status* status) {
  FX_AllowTypes(builder, attr, FX_DTYPE_BIT(dtype));
  succeed(status);
}

void FX_AllowStrings(TF_KernelBuilder* builder) { add_entry(builder, "strings", NULL, 0); }

void TF_KernelBuilder_HostMemory(TF_KernelBuilder* builder, const char* argument) {
  add_entry(builder, "host_memory", argument, 0);
}

void TF_KernelBuilder_Priority(TF_KernelBuilder* builder, int32_t priority) {
  add_entry(builder, "priority", NULL, priority);
}

void TF_RegisterKernelBuilder(const char* name, TF_KernelBuilder* builder, TF_Status* status) {
  (void)name;
  record(builder, status);
}

void TF_DeleteKernelBuilder(TF_KernelBuilder* builder) { delete_builder(builder); }

/* ---- Ops ---- */

TF_OpDefinitionBuilder* TF_NewOpDefinitionBuilder(const char* name) {
  return new_builder(name, (Registration){0});
}

void TF_RegisterOpDefinition(TF_OpDefinitionBuilder* op, TF_Status* status) { record(op, status); }

void TF_DeleteOpDefinitionBuilder(TF_OpDefinitionBuilder* op) { delete_builder(op); }

void TF_OpDefinitionBuilderAddInput(TF_OpDefinitionBuilder* op, const char* spec) {
  add_entry(op, "input", spec, 0);
}

void TF_OpDefinitionBuilderAddOutput(TF_OpDefinitionBuilder* op, const char* spec) {
  add_entry(op, "output", spec, 0);
}

void TF_OpDefinitionBuilderAddAttr(TF_OpDefinitionBuilder* op, const char* spec) {
  add_entry(op, "attr", spec, 0);
}

void FX_SetDoc(TF_OpDefinitionBuilder* op, const char* text) { add_entry(op, "doc", text, 0); }

void TF_OpDefinitionBuilderSetShapeInferenceFunction(
    TF_OpDefinitionBuilder* op, void (*infer)(TF_ShapeInferenceContext*, TF_Status*)) {
  ((Registration*)op)->infer = infer;
}

void FX_SetShapeState(TF_OpDefinitionBuilder* op, void* state) {
  ((Registration*)op)->shape_state = state;
}

#define IGNORED_FLAG(Name)                                                       \
  void TF_OpDefinitionBuilderSet##Name(TF_OpDefinitionBuilder* op, bool value) { \
    (void)op, (void)value;                                                       \
  }
IGNORED_FLAG(IsStateful)
IGNORED_FLAG(IsCommutative)
IGNORED_FLAG(IsAggregate)
IGNORED_FLAG(AllowsUninitializedInput)

void TF_OpDefinitionBuilderDeprecated(TF_OpDefinitionBuilder* op, int version, const char* why) {
  (void)op, (void)version, (void)why;
}
