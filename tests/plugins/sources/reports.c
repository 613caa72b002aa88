/* Ops that write down what the C API tells them, as lines of text. */
#include "support.h"

typedef struct {
  char text[2048];
} Report;

static void say(Report* report, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsprintf(strchr(report->text, '\0'), format, arguments);
  va_end(arguments);
  strcat(report->text, "\n");
}

static void send_report(void* pointer, TF_OpKernelContext* ctx) {
  Report* report = pointer;
  TF_Status* status = TF_NewStatus();
  int64_t size = strlen(report->text);
  TF_Tensor* out = TF_AllocateOutput(ctx, 0, TF_UINT8, &size, 1, size, status);
  memcpy(TF_TensorData(out), report->text, size);
  TF_DeleteTensor(out);
  TF_DeleteStatus(status);
}

#define GET(Kind, ...) (TF_OpKernelConstruction_GetAttr##Kind(ctx, __VA_ARGS__, s), TF_GetCode(s))

static void* report_attrs(TF_OpKernelConstruction* ctx) {
  Report* r = calloc(1, sizeof *r);
  TF_Status* s = TF_NewStatus();
  TF_StringView name = TF_OpKernelConstruction_GetName(ctx);
  say(r, "name: %.*s", (int)name.len, name.data);
  int32_t small[3] = {0}, items, bytes;
  int64_t large[3] = {0};
  float reals[3] = {0};
  TF_Bool flags[3] = {0};
  TF_DataType types[3] = {0};
  char text[8] = ".......", *words[3];
  size_t lengths[3];
  int code;

  code = GET(Int64, "i", large), say(r, "int64: %d %lld", code, (long long)*large);
  code = GET(Int32, "i", small), say(r, "int32: %d %d", code, *small);
  code = GET(Float, "f", reals), say(r, "float: %d %g", code, *reals);
  code = GET(Bool, "b", flags), say(r, "bool: %d %d", code, *flags);
  code = GET(Type, "t", types), say(r, "type: %d %d", code, *types);
  code = GET(String, "s", text, 4), say(r, "string: %d %s", code, text);
  code = GET(Int32List, "ints", small, 2);
  say(r, "int32s: %d %d %d %d", code, small[0], small[1], small[2]);
  code = GET(Int64List, "ints", large, 3), say(r, "int64s: %d %lld", code, (long long)large[2]);
  code = GET(FloatList, "fs", reals, 3), say(r, "floats: %d %g %g", code, reals[0], reals[1]);
  code = GET(BoolList, "bs", flags, 3), say(r, "bools: %d %d %d", code, flags[0], flags[1]);
  code = GET(TypeList, "ts", types, 3), say(r, "types: %d %d %d", code, types[0], types[1]);
  code = GET(StringList, "ss", words, lengths, 3, text, 5);
  say(r, "strings: %d %.*s %.*s", code, (int)lengths[0], words[0], (int)lengths[1], words[1]);
  say(r, "strings without room: %d", GET(StringList, "ss", words, lengths, 3, text, 4));
  const char* sized[] = {"i", "s", "ints", "ss", "none"};
  for (int i = 0; i < 5; ++i) {
    code = GET(Size, sized[i], &items, &bytes);
    say(r, "size of %s: %d %d %d", sized[i], code, items, bytes);
  }
  say(r, "size of missing: %d", GET(Size, "missing", &items, &bytes));
  say(r, "missing: %d", GET(Int64, "missing", large));
  say(r, "float as int: %d", GET(Int64, "f", large));
  say(r, "list as int: %d", GET(Int64, "ints", large));
  say(r, "int as list: %d", GET(Int64List, "i", large, 3));
  say(r, "empty as floats: %d", GET(FloatList, "none", reals, 3));
  say(r, "has: %d %d", TF_OpKernelConstruction_HasAttr(ctx, "i", s),
      TF_OpKernelConstruction_HasAttr(ctx, "missing", s));
  TF_DeleteStatus(s);
  return r;
}

static void report_call(void* unused, TF_OpKernelContext* ctx) {
  Report report = {""}, *r = &report;
  TF_Status* s = TF_NewStatus();
  TF_StringView name = TF_GetOpKernelName(ctx);
  say(r, "name: %.*s", (int)name.len, name.data);
  say(r, "counts: %d %d", TF_NumInputs(ctx), TF_NumOutputs(ctx));
  say(r, "dtypes: %d %d %d", TF_InputDatatype(ctx, 0), TF_InputDatatype(ctx, TF_NumInputs(ctx) - 1),
      TF_ExpectedOutputDataType(ctx, 0));
  const char* arguments[] = {"xs", "rest", "missing"};
  for (int i = 0; i < 3; ++i) {
    TF_InputRange_Args range = {TF_InputRange_Args_STRUCT_SIZE, .status = s};
    TF_InputRange(ctx, arguments[i], &range);
    say(r, "range of %s: %d %d %d", arguments[i], TF_GetCode(s), range.start, range.stop);
  }
  TF_Tensor *x = NULL, *none = NULL;
  TF_GetInput(ctx, -1, &none, s), say(r, "input -1: %d", TF_GetCode(s));
  TF_GetInput(ctx, TF_NumInputs(ctx), &none, s), say(r, "input past the end: %d", TF_GetCode(s));
  TF_GetInput(ctx, 0, &x, s),
      say(r, "status after a success: %d '%s'", TF_GetCode(s), TF_Message(s));
  say(r, "x: %d %d %d %d %d", TF_TensorType(x), TF_NumDims(x), (int)TF_Dim(x, 1),
      (int)TF_TensorElementCount(x), (int)TF_TensorByteSize(x));
  TF_SetOutput(ctx, 1, x, s), say(r, "output past the end: %d", TF_GetCode(s));

  int64_t dims[] = {3, 2};
  TF_AllocatorAttributes attributes = {TF_ALLOCATOR_ATTRIBUTES_STRUCT_SIZE, true};
  TF_Tensor* temp = TF_AllocateTemp(ctx, TF_DOUBLE, dims, 2, &attributes, s);
  say(r, "temp: %d %d %d", TF_GetCode(s), (int)TF_TensorByteSize(temp), TF_TensorIsAligned(temp));
  TF_SetShape(temp, (int64_t[]){6}, 1),
      say(r, "reshaped: %d %d", TF_NumDims(temp), (int)TF_Dim(temp, 0));
  TF_SetShape(temp, (int64_t[]){1}, 1), say(r, "shrunk: %d", (int)TF_TensorByteSize(temp));
  TF_Tensor* roomy = TF_AllocateOutput(ctx, 0, TF_UINT8, (int64_t[]){3}, 1, 100, s);
  say(r, "roomy: %d", (int)TF_TensorByteSize(roomy)), TF_DeleteTensor(roomy);
  TF_TensorBitcastFrom(x, TF_DOUBLE, temp, dims, 2, s), say(r, "bad bitcast: %d", TF_GetCode(s));
  TF_TensorBitcastFrom(x, TF_INT32, temp, dims, 2, s);
  say(r, "bitcast: %d %d %d", TF_GetCode(s), TF_TensorType(temp),
      TF_TensorData(temp) == TF_TensorData(x));
  say(r, "sizes: %d %d %d", (int)TF_DataTypeSize(TF_BFLOAT16), (int)TF_DataTypeSize(TF_COMPLEX128),
      (int)TF_DataTypeSize(TF_STRING));
  TF_DeleteTensor(none);
  TF_DeleteTensor(temp);
  TF_DeleteTensor(x);
  TF_DeleteStatus(s);
  send_report(r, ctx);
}

/* y is x with its last axis first; z is the size of that axis, twice, then x from axis 1 on. */
static void rotate_shape(TF_ShapeInferenceContext* c, TF_Status* s) {
  TF_ShapeHandle *x = TF_NewShapeHandle(), *head = TF_NewShapeHandle(), *tail = TF_NewShapeHandle();
  TF_DimensionHandle* last = TF_NewDimensionHandle();
  TF_ShapeInferenceContextGetInput(c, TF_ShapeInferenceContextNumInputs(c) - 1, x, s);
  TF_ShapeInferenceContextWithRankAtLeast(c, x, 2, x, s);
  if (TF_GetCode(s) == TF_OK) TF_ShapeInferenceContextWithRankAtMost(c, x, 3, x, s);
  if (TF_GetCode(s) == TF_OK) {
    TF_ShapeInferenceContextSubshape(c, x, 0, -1, head, s);
    TF_ShapeInferenceContextSubshape(c, x, -1, 100, tail, s);
    TF_ShapeInferenceContextConcatenateShapes(c, tail, head, head, s);
    TF_ShapeInferenceContextSetOutput(c, 0, head, s);
    if (TF_ShapeInferenceContextRankKnown(c, x)) {
      TF_ShapeInferenceContextDim(c, x, -1, last);
      int64_t size = TF_DimensionHandleValueKnown(last) ? 2 * TF_DimensionHandleValue(last) : -1;
      TF_ShapeHandle* doubled = TF_ShapeInferenceContextVectorFromSize(c, size);
      TF_ShapeInferenceContextSetOutput(c, 1, doubled, s);
      TF_DeleteShapeHandle(doubled);
    } else {
      TF_ShapeInferenceContextWithRank(c, x, 1, x, s);
      TF_ShapeInferenceContextSetOutput(c, 1, x, s);
    }
  }
  TF_DeleteDimensionHandle(last);
  TF_DeleteShapeHandle(x), TF_DeleteShapeHandle(head), TF_DeleteShapeHandle(tail);
}

static void first(void* unused, TF_OpKernelContext* ctx) { put(ctx, 0, 1); }
static void second(void* unused, TF_OpKernelContext* ctx) { put(ctx, 0, 2); }
static void third(void* unused, TF_OpKernelContext* ctx) { put(ctx, 0, 3); }

__attribute__((constructor)) static void register_all(void) {
  DEFINE("CAttrs", NULL, ">report: uint8", "@i: int = 7", "@f: float = 0.5", "@b: bool = true",
         "@t: type = DT_HALF", "@s: string = 'ab'", "@ints: list(int) = [1, -2, 3]",
         "@fs: list(float) = [1.5, -2]", "@bs: list(bool) = [false, true]",
         "@ts: list(type) = [DT_BOOL, DT_UINT64]", "@ss: list(string) = ['abc', 'de']",
         "@none: list(string) = []");
  implement(TF_NewKernelBuilder("CAttrs", "CPU", report_attrs, send_report, free));
  implement(TF_NewKernelBuilder("CCall", "CPU", NULL, report_call, NULL));
  DEFINE("CCall", TF_ShapeInferenceContextSetUnknownShape, "<xs: N * T", "<rest: Ts",
         ">report: uint8", "@N: int >= 1", "@T: {float, string, qint8, resource}",
         "@Ts: list(type)");
  DEFINE("CRotate", rotate_shape, "<x: float", ">y: float", ">z: float");

  TF_Status* status = TF_NewStatus();
  DEFINE("CChosen", NULL, "<x: T", ">which: int64", "@T: type");
  TF_KernelBuilder* kernel = TF_NewKernelBuilder("CChosen", "CPU", NULL, second, NULL);
  TF_KernelBuilder_TypeConstraint(kernel, "T", TF_FLOAT, status);
  TF_KernelBuilder_Priority(kernel, 1);
  implement(kernel);
  kernel = TF_NewKernelBuilder("CChosen", "CPU", NULL, third, NULL);
  TF_KernelBuilder_TypeConstraint(kernel, "T", TF_DOUBLE, status);
  TF_KernelBuilder_Priority(kernel, -1);
  implement(kernel);
  implement(TF_NewKernelBuilder("CChosen", "CPU", NULL, first, NULL));
  kernel = TF_NewKernelBuilder("CChosen", "GPU", NULL, third, NULL);
  TF_KernelBuilder_HostMemory(kernel, "x");
  TF_KernelBuilder_Priority(kernel, 9);
  implement(kernel);
  TF_DeleteKernelBuilder(TF_NewKernelBuilder("CChosen", "CPU", NULL, third, NULL));
  TF_DeleteOpDefinitionBuilder(TF_NewOpDefinitionBuilder("CAbandoned"));
  TF_DeleteStatus(status);
}
