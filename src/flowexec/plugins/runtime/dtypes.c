/* This file has the sizes and names of the element types. */

typedef struct {
  size_t size;
  const char* name;
} DTypeFacts;

static DTypeFacts facts_of(TF_DataType dtype) {
  static const DTypeFacts table[] = {
      [TF_BOOL] = {1, "bool"},           [TF_INT8] = {1, "int8"},
      [TF_INT16] = {2, "int16"},         [TF_INT32] = {4, "int32"},
      [TF_INT64] = {8, "int64"},         [TF_UINT8] = {1, "uint8"},
      [TF_UINT16] = {2, "uint16"},       [TF_UINT32] = {4, "uint32"},
      [TF_UINT64] = {8, "uint64"},       [TF_BFLOAT16] = {2, "bfloat16"},
      [TF_HALF] = {2, "half"},           [TF_FLOAT] = {4, "float"},
      [TF_DOUBLE] = {8, "double"},       [TF_COMPLEX64] = {8, "complex64"},
      [TF_COMPLEX128] = {16, "complex128"},
      [TF_STRING] = {0, "string"},       [TF_RESOURCE] = {0, "resource"},
      [TF_VARIANT] = {0, "variant"},     [TF_QINT8] = {1, "qint8"},
      [TF_QINT16] = {2, "qint16"},       [TF_QINT32] = {4, "qint32"},
      [TF_QUINT8] = {1, "quint8"},       [TF_QUINT16] = {2, "quint16"},
  };
  size_t code = dtype;
  if (code < sizeof table / sizeof *table && table[code].name) return table[code];
  bool is_narrow = code >= TF_FLOAT8_E5M2 && code <= TF_FLOAT4_E2M1FN;
  return is_narrow ? (DTypeFacts){1, "a narrow type"} : (DTypeFacts){0, "an invalid type"};
}

size_t TF_DataTypeSize(TF_DataType dtype) { return facts_of(dtype).size; }

/* Returns the size of an element in a buffer, or 0 if this library cannot hold the type. */
static size_t element_size(TF_DataType dtype) {
  return dtype == TF_STRING && FX_Strings ? FX_Strings()->size : TF_DataTypeSize(dtype);
}

const char* FX_DataTypeName(TF_DataType dtype) { return facts_of(dtype).name; }
