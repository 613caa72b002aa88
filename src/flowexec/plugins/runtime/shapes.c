/* This file has the functions that a shape function calls. A shape function runs with the GIL held,
 * so it may call back into the host. */

/* The host fills this in. */
struct TF_ShapeInferenceContext {
  const Registration* op;
  const FX_Node* node;
  const TF_ShapeHandle* inputs;
  TF_ShapeHandle* outputs;
  int64_t (*combine_dims)(char operation, int64_t a, int64_t b);
  void* (*input_array)(int index);
  void (*input_as_shape)(int index, TF_ShapeHandle* result);
};

struct TF_DimensionHandle {
  int64_t code;
};

typedef TF_ShapeInferenceContext Inference;

static const TF_ShapeHandle unknown_shape = {FX_UNKNOWN, {0}};

void* FX_ShapeState(Inference* c) { return c->op->shape_state; }

const FX_Node* FX_ShapeNode(Inference* c) { return c->node; }

int64_t FX_CombineDims(Inference* c, char operation, int64_t a, int64_t b) {
  return c->combine_dims(operation, a, b);
}

void FX_InputAsShape(Inference* c, int index, TF_ShapeHandle* result) {
  c->input_as_shape(index, result);
}

/* ---- Handles ---- */

static TF_ShapeHandle* new_shape(TF_ShapeHandle value) {
  return memcpy(or_abort(malloc(sizeof value)), &value, sizeof value);
}

TF_ShapeHandle* TF_NewShapeHandle(void) { return new_shape(unknown_shape); }

TF_ShapeHandle* TF_ShapeInferenceContextScalar(Inference* c) {
  (void)c;
  return new_shape((TF_ShapeHandle){0});
}

TF_ShapeHandle* TF_ShapeInferenceContextVectorFromSize(Inference* c, size_t size) {
  (void)c;
  return new_shape((TF_ShapeHandle){1, {size > INT64_MAX ? FX_UNKNOWN : (int64_t)size}});
}

void TF_DeleteShapeHandle(TF_ShapeHandle* shape) { free(shape); }

TF_DimensionHandle* TF_NewDimensionHandle(void) {
  TF_DimensionHandle* dim = or_abort(malloc(sizeof *dim));
  dim->code = FX_UNKNOWN;
  return dim;
}

int TF_DimensionHandleValueKnown(TF_DimensionHandle* dim) { return dim->code >= 0; }

int64_t TF_DimensionHandleValue(TF_DimensionHandle* dim) {
  return dim->code >= 0 ? dim->code : FX_UNKNOWN;
}

void TF_DeleteDimensionHandle(TF_DimensionHandle* dim) { free(dim); }

/* ---- The node ---- */

int64_t TF_ShapeInferenceContextNumInputs(Inference* c) { return c->node->inputs.num_slots; }

void TF_ShapeInferenceContextGetInput(Inference* c, int index, TF_ShapeHandle* result,
                                      TF_Status* status) {
  if (has_slot(&c->node->inputs, "input", index, status)) *result = c->inputs[index];
}

void TF_ShapeInferenceContextSetOutput(Inference* c, int index, TF_ShapeHandle* shape,
                                       TF_Status* status) {
  if (has_slot(&c->node->outputs, "output", index, status)) c->outputs[index] = *shape;
}

void TF_ShapeInferenceContextSetUnknownShape(Inference* c, TF_Status* status) {
  for (int index = 0; index < c->node->outputs.num_slots; ++index)
    c->outputs[index] = unknown_shape;
  succeed(status);
}

void TF_ShapeInferenceContext_GetAttrType(Inference* c, const char* attr, TF_DataType* value,
                                          TF_Status* status) {
  get_Type(c->node, attr, false, value, 1, status);
}

/* ---- Ranks and dimensions ---- */

int64_t TF_ShapeInferenceContextRank(Inference* c, TF_ShapeHandle* shape) {
  (void)c;
  return shape->rank;
}

int TF_ShapeInferenceContextRankKnown(Inference* c, TF_ShapeHandle* shape) {
  return TF_ShapeInferenceContextRank(c, shape) != FX_UNKNOWN;
}

/* Copies `shape` to `result` if its rank `fits` or is unknown, and otherwise sets an error. */
static bool keep_if(bool fits, const char* relation, int64_t rank, const TF_ShapeHandle* shape,
                    TF_ShapeHandle* result, TF_Status* status) {
  if (fits || shape->rank == FX_UNKNOWN) {
    *result = *shape;
    return succeed(status);
  }
  refuse(status, TF_INVALID_ARGUMENT,
         "the shape must be %srank %" PRId64 ", but %s is rank %" PRId64, relation, rank,
         show_shape(shape->dims, shape->rank).text, shape->rank);
  *result = unknown_shape;
  return false;
}

static bool is_possible_rank(int64_t rank, TF_Status* status) {
  if (rank >= 0 && rank <= FX_MAX_RANK) return succeed(status);
  return refuse(status, TF_INVALID_ARGUMENT, "no shape has rank %" PRId64, rank);
}

void TF_ShapeInferenceContextWithRank(Inference* c, TF_ShapeHandle* shape, int64_t rank,
                                      TF_ShapeHandle* result, TF_Status* status) {
  (void)c;
  if (!keep_if(shape->rank == rank, "", rank, shape, result, status)) return;
  if (result->rank == FX_UNKNOWN && rank != FX_UNKNOWN && is_possible_rank(rank, status)) {
    for (result->rank = 0; result->rank < rank; ++result->rank) {
      result->dims[result->rank] = FX_UNKNOWN;
    }
  }
}

void TF_ShapeInferenceContextWithRankAtLeast(Inference* c, TF_ShapeHandle* shape, int64_t rank,
                                             TF_ShapeHandle* result, TF_Status* status) {
  (void)c;
  keep_if(shape->rank >= rank, "at least ", rank, shape, result, status);
}

void TF_ShapeInferenceContextWithRankAtMost(Inference* c, TF_ShapeHandle* shape, int64_t rank,
                                            TF_ShapeHandle* result, TF_Status* status) {
  (void)c;
  keep_if(shape->rank <= rank, "at most ", rank, shape, result, status);
}

void TF_ShapeInferenceContextDim(Inference* c, TF_ShapeHandle* shape, int64_t axis,
                                 TF_DimensionHandle* result) {
  (void)c;
  bool exists = axis >= -shape->rank && axis < shape->rank;
  result->code = exists ? shape->dims[axis < 0 ? axis + shape->rank : axis] : FX_UNKNOWN;
}

static void append_dims(TF_ShapeHandle* to, const TF_ShapeHandle* from, int64_t start,
                        int64_t end) {
  while (start < end) to->dims[to->rank++] = from->dims[start++];
}

void TF_ShapeInferenceContextSubshape(Inference* c, TF_ShapeHandle* shape, int64_t start,
                                      int64_t end, TF_ShapeHandle* result, TF_Status* status) {
  (void)c;
  TF_ShapeHandle part = unknown_shape;
  int64_t rank = shape->rank;
  succeed(status);
  if (rank != FX_UNKNOWN) {
    int64_t first = start < 0 ? start + rank : start < rank ? start : rank;
    int64_t stop = end < 0 ? end + rank : end < rank ? end : rank;
    if (first < 0 || first > stop) {
      refuse(status, TF_INVALID_ARGUMENT, "shape %s has no axes from %" PRId64 " to %" PRId64,
             show_shape(shape->dims, rank).text, start, end);
    } else {
      part.rank = 0;
      append_dims(&part, shape, first, stop);
    }
  }
  *result = part;
}

void TF_ShapeInferenceContextConcatenateShapes(Inference* c, TF_ShapeHandle* first,
                                               TF_ShapeHandle* second, TF_ShapeHandle* result,
                                               TF_Status* status) {
  (void)c;
  TF_ShapeHandle whole = unknown_shape;
  succeed(status);
  if (first->rank != FX_UNKNOWN && second->rank != FX_UNKNOWN &&
      is_possible_rank(first->rank + second->rank, status)) {
    whole = *first;
    append_dims(&whole, second, 0, second->rank);
  }
  *result = whole;
}
