/* This header declares the element types of tensors. */
#ifndef FLOWEXEC_TF_DATATYPE_H
#define FLOWEXEC_TF_DATATYPE_H

#include "tensorflow/c/c_api_macros.h"

FX_BEGIN_C

typedef enum TF_DataType {
  TF_BOOL = 10,
  TF_INT8 = 6, TF_INT16 = 5, TF_INT32 = 3, TF_INT64 = 9,
  TF_UINT8 = 4, TF_UINT16 = 17, TF_UINT32 = 22, TF_UINT64 = 23,
  TF_BFLOAT16 = 14, TF_HALF = 19, TF_FLOAT = 1, TF_DOUBLE = 2,
  TF_COMPLEX64 = 8, TF_COMPLEX = TF_COMPLEX64, TF_COMPLEX128 = 18,

  /* A source may name the remaining types, but no kernel in this API is given a tensor of them. */
  TF_STRING = 7, TF_RESOURCE = 20, TF_VARIANT = 21,
  TF_QINT8 = 11, TF_QINT16 = 15, TF_QINT32 = 13, TF_QUINT8 = 12, TF_QUINT16 = 16,
  TF_FLOAT8_E5M2 = 24, TF_FLOAT8_E4M3FN, TF_FLOAT8_E4M3FNUZ, TF_FLOAT8_E4M3B11FNUZ,
  TF_FLOAT8_E5M2FNUZ, TF_INT4, TF_UINT4, TF_INT2, TF_UINT2, TF_FLOAT4_E2M1FN
} TF_DataType;

/* Returns the size of one element, or 0 for a type whose elements are not flat bytes. */
size_t TF_DataTypeSize(TF_DataType dtype);

FX_END_C

#endif
