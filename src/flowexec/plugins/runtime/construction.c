/* This file has the kernel of one node, and the functions with which its constructor reads
 * attrs. */

enum { EXPENSE_UNSTATED = -1 };

/* The context outlives the construction, as the host's handle on the kernel. The host reads
 * `expense`. */
struct TF_OpKernelConstruction {
  int expense; /* 0, 1 or EXPENSE_UNSTATED */
  const Registration* functions;
  const FX_Node* node;
  _Atomic InputUse input_use;
  void* state;
  FirstFailure failure;
};

typedef TF_OpKernelConstruction Kernel;

const FX_Node* FX_ConstructionNode(Kernel* kernel) { return kernel->node; }

void FX_SetExpensive(Kernel* kernel, bool is_expensive) { kernel->expense = is_expensive; }

static TF_StringView view_of(const char* text) { return (TF_StringView){text, strlen(text)}; }

TF_StringView TF_OpKernelConstruction_GetName(Kernel* kernel) {
  return view_of(kernel->node->name);
}

void TF_OpKernelConstruction_Failure(Kernel* kernel, TF_Status* status) {
  note_failure(&kernel->failure, TF_GetCode(status), TF_Message(status));
}

static const FX_Attr* attr_named(const FX_Node* node, const char* name, TF_Status* status) {
  for (int index = 0; name && index < node->num_attrs; ++index) {
    if (strcmp(node->attrs[index].name, name) == 0 && succeed(status)) return &node->attrs[index];
  }
  refuse(status, TF_NOT_FOUND, "op %s has no attr '%s'", node->op, name ? name : "");
  return NULL;
}

const FX_Attr* FX_FindAttr(const FX_Node* node, const char* name, const char* kind, bool is_list,
                           TF_Status* status) {
  const FX_Attr* attr = attr_named(node, name, status);
  if (attr == NULL) return NULL;
  /* As in TensorFlow, an empty list is a list of any kind. */
  if (attr->is_list == is_list && (attr->count == 0 || strcmp(attr->kind, kind) == 0)) return attr;
  refuse(status, TF_INVALID_ARGUMENT, "attr '%s' is %s%s, but was read as %s%s", name,
         attr->is_list ? "a list of " : "", attr->kind, is_list ? "a list of " : "", kind);
  return NULL;
}

bool TF_OpKernelConstruction_HasAttr(Kernel* kernel, const char* name, TF_Status* status) {
  succeed(status);
  return attr_named(kernel->node, name, NULL) != NULL;
}

void TF_OpKernelConstruction_GetAttrSize(Kernel* kernel, const char* name, int32_t* items,
                                         int32_t* bytes, TF_Status* status) {
  const FX_Attr* attr = attr_named(kernel->node, name, status);
  *items = attr && attr->is_list ? attr->count : -1;
  *bytes = -1;
  if (attr && attr->count && (!strcmp(attr->kind, "string") || !strcmp(attr->kind, "shape"))) {
    *bytes = 0;
    for (int index = 0; index < attr->count; ++index) *bytes += (int32_t)attr->items[index].number;
  }
}

static bool fits_int32(const FX_Attr* attr, TF_Status* status) {
  for (int index = 0; index < attr->count; ++index) {
    int64_t number = attr->items[index].number;
    if (number < INT32_MIN || number > INT32_MAX) {
      return refuse(status, TF_INVALID_ARGUMENT,
                    "attr '%s' holds %" PRId64 ", which does not fit int32", attr->name, number);
    }
  }
  return true;
}

#define ATTR_GETTERS(Kind, type, kind, field, is_acceptable)                                    \
  static void get_##Kind(const FX_Node* node, const char* name, bool is_list, type* values,     \
                         int room, TF_Status* status) {                                         \
    const FX_Attr* attr = FX_FindAttr(node, name, kind, is_list, status);                       \
    if (attr == NULL || !(is_acceptable)) return;                                               \
    for (int i = 0; i < attr->count && i < room; ++i) values[i] = (type)attr->items[i].field;   \
  }                                                                                             \
  void TF_OpKernelConstruction_GetAttr##Kind(Kernel* kernel, const char* name, type* value,     \
                                             TF_Status* status) {                               \
    get_##Kind(kernel->node, name, false, value, 1, status);                                    \
  }                                                                                             \
  void TF_OpKernelConstruction_GetAttr##Kind##List(Kernel* kernel, const char* name,            \
                                                   type* values, int room, TF_Status* status) { \
    get_##Kind(kernel->node, name, true, values, room, status);                                 \
  }
ATTR_GETTERS(Type, TF_DataType, "type", number, true)
ATTR_GETTERS(Int32, int32_t, "int", number, fits_int32(attr, status))
ATTR_GETTERS(Int64, int64_t, "int", number, true)
ATTR_GETTERS(Float, float, "float", real, true)
ATTR_GETTERS(Bool, TF_Bool, "bool", number, true)

void TF_OpKernelConstruction_GetAttrString(Kernel* kernel, const char* name, char* text,
                                           size_t room, TF_Status* status) {
  const FX_Attr* attr = FX_FindAttr(kernel->node, name, "string", false, status);
  size_t length = attr ? (size_t)attr->items->number : 0;
  if (length && room) memcpy(text, attr->items->data, length < room ? length : room);
}

void TF_OpKernelConstruction_GetAttrStringList(Kernel* kernel, const char* name, char** strings,
                                               size_t* lengths, int room, void* storage,
                                               size_t storage_size, TF_Status* status) {
  const FX_Attr* attr = FX_FindAttr(kernel->node, name, "string", true, status);
  size_t used = 0;
  for (int index = 0; attr && index < attr->count && index < room; ++index) {
    size_t length = lengths[index] = (size_t)attr->items[index].number;
    if (length > storage_size - used) {
      refuse(status, TF_INVALID_ARGUMENT, "the strings of attr '%s' need more than %zu bytes", name,
             storage_size);
      return;
    }
    strings[index] = storage ? (char*)storage + used : NULL;
    if (length) memcpy(strings[index], attr->items[index].data, length);
    used += length;
  }
}
