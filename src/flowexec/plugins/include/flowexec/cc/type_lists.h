// TF_CALL_...(m) expands to m(type) for each type in a list. The lists leave out the handles and
// quantized types, which no plugin's kernel is ever given.
#pragma once

#include "flowexec/cc/types.h"

#define TF_CALL_bool(m) m(bool)
#define TF_CALL_int8(m) m(::tensorflow::int8)
#define TF_CALL_int16(m) m(::tensorflow::int16)
#define TF_CALL_int32(m) m(::tensorflow::int32)
#define TF_CALL_int64(m) m(::tensorflow::int64)
#define TF_CALL_uint8(m) m(::tensorflow::uint8)
#define TF_CALL_uint16(m) m(::tensorflow::uint16)
#define TF_CALL_uint32(m) m(::tensorflow::uint32)
#define TF_CALL_uint64(m) m(::tensorflow::uint64)
#define TF_CALL_bfloat16(m) m(::tensorflow::bfloat16)
#define TF_CALL_half(m) m(::Eigen::half)
#define TF_CALL_float(m) m(float)
#define TF_CALL_double(m) m(double)
#define TF_CALL_complex64(m) m(::tensorflow::complex64)
#define TF_CALL_complex128(m) m(::tensorflow::complex128)
#define TF_CALL_string(m) m(::tensorflow::tstring)
#define TF_CALL_tstring(m) m(::tensorflow::tstring)

#define TF_CALL_resource(m)
#define TF_CALL_resource_handle(m)
#define TF_CALL_variant(m)
#define TF_CALL_float8_e5m2(m)
#define TF_CALL_float8_e4m3fn(m)
#define TF_CALL_int4(m)
#define TF_CALL_uint4(m)
#define TF_CALL_qint8(m)
#define TF_CALL_qint16(m)
#define TF_CALL_qint32(m)
#define TF_CALL_quint8(m)
#define TF_CALL_quint16(m)
#define TF_CALL_QUANTIZED_TYPES(m)

#define TF_CALL_INTEGRAL_TYPES_NO_INT32(m)                                             \
  TF_CALL_int8(m) TF_CALL_int16(m) TF_CALL_int64(m) TF_CALL_uint8(m) TF_CALL_uint16(m) \
  TF_CALL_uint32(m) TF_CALL_uint64(m)
#define TF_CALL_FLOAT_TYPES(m) \
  TF_CALL_bfloat16(m) TF_CALL_half(m) TF_CALL_float(m) TF_CALL_double(m)
#define TF_CALL_COMPLEX_TYPES(m) TF_CALL_complex64(m) TF_CALL_complex128(m)

#define TF_CALL_REAL_NUMBER_TYPES_NO_INT32(m) \
  TF_CALL_INTEGRAL_TYPES_NO_INT32(m) TF_CALL_FLOAT_TYPES(m)
#define TF_CALL_NUMBER_TYPES_NO_INT32(m) \
  TF_CALL_REAL_NUMBER_TYPES_NO_INT32(m) TF_CALL_COMPLEX_TYPES(m)

#define TF_CALL_INTEGRAL_TYPES(m) TF_CALL_int32(m) TF_CALL_INTEGRAL_TYPES_NO_INT32(m)
#define TF_CALL_REAL_NUMBER_TYPES(m) TF_CALL_int32(m) TF_CALL_REAL_NUMBER_TYPES_NO_INT32(m)
#define TF_CALL_NUMBER_TYPES(m) TF_CALL_int32(m) TF_CALL_NUMBER_TYPES_NO_INT32(m)
#define TF_CALL_REAL_NUMBER_TYPES_NO_BFLOAT16(m) \
  TF_CALL_INTEGRAL_TYPES(m) TF_CALL_half(m) TF_CALL_float(m) TF_CALL_double(m)

#define TF_CALL_POD_TYPES(m) TF_CALL_bool(m) TF_CALL_NUMBER_TYPES(m)
#define TF_CALL_POD_STRING_TYPES(m) TF_CALL_POD_TYPES(m) TF_CALL_tstring(m)
#define TF_CALL_ALL_TYPES(m) TF_CALL_POD_STRING_TYPES(m)

#define TF_CALL_GPU_NUMBER_TYPES(m) TF_CALL_FLOAT_TYPES(m)
#define TF_CALL_GPU_NUMBER_TYPES_NO_HALF(m) TF_CALL_float(m) TF_CALL_double(m)
#define TF_CALL_GPU_ALL_TYPES(m) TF_CALL_bool(m) TF_CALL_FLOAT_TYPES(m) TF_CALL_COMPLEX_TYPES(m)
