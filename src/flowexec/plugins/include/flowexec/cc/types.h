// This header has the element types as C++ types and as DataType values, and maps between them.
#pragma once

#include <array>
#include <complex>
#include <vector>

#include "flowexec/cc/eigen.h"
#include "flowexec/cc/span.h"
#include "flowexec/cc/status.h"

namespace tensorflow {

using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;
using Eigen::bfloat16;
using complex64 = std::complex<float>;
using complex128 = std::complex<double>;

// This is an element of a tensor of strings. It adds no data, so older ops can read it as a
// std::string.
struct tstring : std::string {
  using basic_string::basic_string;
  using basic_string::operator=;
  tstring() = default;
  tstring(std::string text) : basic_string(std::move(text)) {}

  void resize_uninitialized(size_t size) { resize(size); }
  char* mdata() { return data(); }
};

inline constexpr int32 kint32min = INT32_MIN, kint32max = INT32_MAX;
inline constexpr int64 kint64min = INT64_MIN, kint64max = INT64_MAX;
inline constexpr uint8 kuint8max = UINT8_MAX;
inline constexpr uint16 kuint16max = UINT16_MAX;
inline constexpr uint32 kuint32max = UINT32_MAX;
inline constexpr uint64 kuint64max = UINT64_MAX;

inline constexpr const char* DEVICE_CPU = "CPU";
inline constexpr const char* DEVICE_GPU = "GPU";
inline constexpr const char* DEVICE_DEFAULT = "DEFAULT";

// Calls m(type, CONSTANT) for each type that has both a C++ type and a DataType value.
#define FX_FOR_EACH_TYPE(m)                                                    \
  m(bool, BOOL) m(int8, INT8) m(int16, INT16) m(int32, INT32) m(int64, INT64)  \
  m(uint8, UINT8) m(uint16, UINT16) m(uint32, UINT32) m(uint64, UINT64)        \
  m(bfloat16, BFLOAT16) m(Eigen::half, HALF) m(float, FLOAT) m(double, DOUBLE) \
  m(complex64, COMPLEX64) m(complex128, COMPLEX128) m(tstring, STRING)

enum DataType : int {
  DT_INVALID = 0,
#define FX_VALUE(type, CONSTANT) DT_##CONSTANT = TF_##CONSTANT,
  FX_FOR_EACH_TYPE(FX_VALUE)
  FX_VALUE(, RESOURCE) FX_VALUE(, VARIANT) FX_VALUE(, QINT8) FX_VALUE(, QINT16)
  FX_VALUE(, QINT32) FX_VALUE(, QUINT8) FX_VALUE(, QUINT16)
#undef FX_VALUE
};

using DataTypeVector = std::vector<DataType>;
using DataTypeSlice = absl::Span<const DataType>;

template <typename T>
struct DataTypeToEnum;
template <DataType kValue>
struct EnumToDataType;

#define FX_BOTH_WAYS(type, CONSTANT)                 \
  template <>                                        \
  struct DataTypeToEnum<type> {                      \
    static constexpr DataType value = DT_##CONSTANT; \
    static constexpr DataType v() { return value; }  \
  };                                                 \
  template <>                                        \
  struct EnumToDataType<DT_##CONSTANT> {             \
    using Type = type;                               \
  };
FX_FOR_EACH_TYPE(FX_BOTH_WAYS)
#undef FX_BOTH_WAYS

// Older ops take int64 to be `long long`, and a string to be a std::string.
template <>
struct DataTypeToEnum<long long> : DataTypeToEnum<int64> {};
template <>
struct DataTypeToEnum<unsigned long long> : DataTypeToEnum<uint64> {};
template <>
struct DataTypeToEnum<std::string> : DataTypeToEnum<tstring> {};
template <typename T>
struct DataTypeToEnum<const T> : DataTypeToEnum<T> {};

inline int DataTypeSize(DataType dtype) {
  return static_cast<int>(TF_DataTypeSize(static_cast<TF_DataType>(dtype)));
}

inline string DataTypeString(DataType dtype) {
  return FX_DataTypeName(static_cast<TF_DataType>(dtype));
}

inline bool DataTypeIsFloating(DataType t) {
  return t == DT_BFLOAT16 || t == DT_HALF || t == DT_FLOAT || t == DT_DOUBLE;
}
inline bool DataTypeIsComplex(DataType t) { return t == DT_COMPLEX64 || t == DT_COMPLEX128; }
inline bool DataTypeIsSigned(DataType t) {
  return t == DT_INT8 || t == DT_INT16 || t == DT_INT32 || t == DT_INT64;
}
inline bool DataTypeIsUnsigned(DataType t) {
  return t == DT_UINT8 || t == DT_UINT16 || t == DT_UINT32 || t == DT_UINT64;
}
inline bool DataTypeIsInteger(DataType t) { return DataTypeIsSigned(t) || DataTypeIsUnsigned(t); }
inline bool DataTypeCanUseMemcpy(DataType t) { return DataTypeSize(t) > 0; }
inline bool IsRefType(DataType) { return false; }
inline DataType BaseType(DataType t) { return t; }

template <typename T>
struct is_complex : std::false_type {};
template <typename T>
struct is_complex<std::complex<T>> : std::true_type {};
template <typename T>
struct is_simple_type : std::is_trivially_copyable<T> {};

// Returns whether 0 <= index < limit.
template <typename Index, typename Limit>
bool FastBoundsCheck(Index index, Limit limit) {
  return static_cast<uint64>(index) < static_cast<uint64>(limit);
}

namespace port {
inline constexpr bool kLittleEndian = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;
}

namespace internal {
// Reads a value exactly once, so that the value that is checked is the value that is used.
template <typename T>
T SubtleMustCopy(const T& value) {
  return *static_cast<const volatile T*>(&value);
}
}  // namespace internal

}  // namespace tensorflow

template <>
struct std::hash<tensorflow::tstring> : std::hash<std::string> {};
