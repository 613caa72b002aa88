// This header says where the batch, the channels and the spatial axes of an image are.
#pragma once

#include "flowexec/cc/tensor.h"

namespace tensorflow {

enum TensorFormat { FORMAT_NHWC, FORMAT_NCHW };

inline string ToString(TensorFormat format) { return format == FORMAT_NHWC ? "NHWC" : "NCHW"; }

inline bool FormatFromString(StringPiece name, TensorFormat* format) {
  const bool has_channels_last = name == "NHWC" || name == "NDHWC";
  if (!has_channels_last && name != "NCHW" && name != "NCDHW") return false;
  *format = has_channels_last ? FORMAT_NHWC : FORMAT_NCHW;
  return true;
}

inline string GetConvnetDataFormatAttrString() { return "data_format: {'NHWC', 'NCHW'} = 'NHWC'"; }
inline string GetConvnet3dDataFormatAttrString() {
  return "data_format: {'NDHWC', 'NCDHW'} = 'NDHWC'";
}

inline int GetTensorSpatialDims(int rank, TensorFormat) { return rank - 2; }
inline int GetTensorDimsFromSpatialDims(int spatial, TensorFormat) { return spatial + 2; }
inline int GetTensorBatchDimIndex(int, TensorFormat) { return 0; }
inline int GetTensorFeatureDimIndex(int rank, TensorFormat format) {
  return format == FORMAT_NHWC ? rank - 1 : 1;
}
inline int GetTensorSpatialDimIndex(int rank, TensorFormat format, int spatial_axis) {
  CHECK(FastBoundsCheck(spatial_axis, rank - 2)) << "rank " << rank << ", axis " << spatial_axis;
  return spatial_axis + (format == FORMAT_NHWC ? 1 : 2);
}

// `axis` is 'N', 'C', a digit that numbers a spatial axis, or 'H' or 'W' for the last two spatial
// axes.
inline int GetTensorDimIndex(TensorFormat format, char axis, int rank = 4) {
  if (axis == 'N') return 0;
  if (axis == 'C') return GetTensorFeatureDimIndex(rank, format);
  const int spatial_axis = axis == 'H' ? rank - 4 : axis == 'W' ? rank - 3 : axis - '0';
  return GetTensorSpatialDimIndex(rank, format, spatial_axis);
}
template <int kSpatialAxes>
int GetTensorDimIndex(TensorFormat format, char axis) {
  return GetTensorDimIndex(format, axis, kSpatialAxes + 2);
}

// Returns an axis's item from a list that has one for each axis, such as strides.
template <typename T>
T GetTensorDim(absl::Span<const T> items, TensorFormat format, char axis) {
  const int index = GetTensorDimIndex(format, axis, items.size() == 5 ? 5 : 4);
  CHECK_LT(index, items.size()) << "there is no axis " << axis;
  return items[index];
}
template <typename T>
T GetTensorDim(const std::vector<T>& items, TensorFormat format, char axis) {
  return GetTensorDim(absl::Span<const T>(items), format, axis);
}
inline int64 GetTensorDim(const TensorShape& shape, TensorFormat format, char axis) {
  return GetTensorDim(shape.dim_sizes(), format, axis);
}
inline int64 GetTensorDim(const Tensor& tensor, TensorFormat format, char axis) {
  return GetTensorDim(tensor.shape(), format, axis);
}

inline Status ShapeFromFormatWithStatus(TensorFormat format, int64 batch,
                                        absl::Span<const int64> spatial, int64 channels,
                                        TensorShape* result) {
  std::vector<int64> sizes(spatial.begin(), spatial.end());
  sizes.insert(format == FORMAT_NHWC ? sizes.end() : sizes.begin(), channels);
  sizes.insert(sizes.begin(), batch);
  return TensorShape::BuildTensorShape(sizes, result);
}
inline Status ShapeFromFormatWithStatus(TensorFormat format, int64 batch, int64 height, int64 width,
                                        int64 channels, TensorShape* result) {
  return ShapeFromFormatWithStatus(format, batch, {height, width}, channels, result);
}
inline TensorShape ShapeFromFormat(TensorFormat format, int64 batch,
                                   absl::Span<const int64> spatial, int64 channels) {
  TensorShape shape;
  flowexec::Require(ShapeFromFormatWithStatus(format, batch, spatial, channels, &shape));
  return shape;
}
inline TensorShape ShapeFromFormat(TensorFormat format, int64 batch, int64 height, int64 width,
                                   int64 channels) {
  return ShapeFromFormat(format, batch, {height, width}, channels);
}

}  // namespace tensorflow
