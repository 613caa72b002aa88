// This header has Padding, and counts the positions of a sliding window.
#pragma once

#include "flowexec/cc/shape_inference.h"

namespace tensorflow {

enum Padding { VALID = 1, SAME, EXPLICIT };

inline string GetPaddingAttrString() { return "padding: {'SAME', 'VALID'}"; }
inline string GetPaddingAttrStringWithExplicit() {
  return "padding: {'SAME', 'VALID', 'EXPLICIT'}";
}
inline string GetExplicitPaddingsAttrString() { return "explicit_paddings: list(int) = []"; }

inline Status GetPaddingFromString(StringPiece name, Padding* padding) {
  if (name != "VALID" && name != "SAME" && name != "EXPLICIT") {
    return errors::NotFound("there is no padding '", name, "'");
  }
  *padding = name == "VALID" ? VALID : name == "SAME" ? SAME : EXPLICIT;
  return OkStatus();
}

// With EXPLICIT padding, `before` and `after` are inputs. With any other, they are outputs.
inline Status GetWindowedOutputSizeVerbose(int64 size, int64 window, int64 dilation, int64 stride,
                                           Padding padding, int64* places, int64* before,
                                           int64* after) {
  if (stride < 1 || dilation < 1) {
    return errors::InvalidArgument("stride ", stride, " or dilation ", dilation, " is below 1");
  }
  const int64 reach = (window - 1) * dilation + 1;
  if (padding == SAME) {
    *places = (size + stride - 1) / stride;
    const int64 added = std::max<int64>((*places - 1) * stride + reach - size, 0);
    *before = added / 2;
    *after = added - *before;
  } else {
    if (padding == VALID) *before = *after = 0;
    *places = (size + *before + *after - reach + stride) / stride;
  }
  if (*places >= 0) return OkStatus();
  return errors::InvalidArgument("a window of ", reach, " does not fit in ", size);
}

inline Status GetWindowedOutputSize(int64 size, int64 window, int64 dilation, int64 stride,
                                    Padding padding, int64* places, int64* before) {
  if (padding == EXPLICIT) return errors::Internal("EXPLICIT needs GetWindowedOutputSizeVerbose");
  int64 after;
  return GetWindowedOutputSizeVerbose(size, window, dilation, stride, padding, places, before,
                                      &after);
}

// These are the older forms, which have no dilation unless their names end in V2.
inline Status GetWindowedOutputSizeVerbose(int64 size, int64 window, int64 stride, Padding padding,
                                           int64* places, int64* before, int64* after) {
  return GetWindowedOutputSizeVerbose(size, window, 1, stride, padding, places, before, after);
}
inline Status GetWindowedOutputSize(int64 size, int64 window, int64 stride, Padding padding,
                                    int64* places, int64* before) {
  return GetWindowedOutputSize(size, window, 1, stride, padding, places, before);
}
template <typename... Arguments>
Status GetWindowedOutputSizeVerboseV2(Arguments... arguments) {
  return GetWindowedOutputSizeVerbose(arguments...);
}
template <typename... Arguments>
Status GetWindowedOutputSizeV2(Arguments... arguments) {
  return GetWindowedOutputSize(arguments...);
}

namespace shape_inference {

inline Status GetWindowedOutputSizeFromDims(InferenceContext* c, DimensionHandle size,
                                            DimensionOrConstant window, int64 stride,
                                            Padding padding, DimensionHandle* places) {
  if (stride < 1) return errors::InvalidArgument("stride ", stride, " must be positive");
  if (padding == EXPLICIT) return errors::InvalidArgument("the sizes of the padding are needed");
  if (padding == VALID) TF_RETURN_IF_ERROR(c->Subtract(size, window, &size));
  TF_RETURN_IF_ERROR(c->Add(size, padding == VALID ? stride : stride - 1, &size));
  return c->Divide(size, stride, false, places);
}

}  // namespace shape_inference

}  // namespace tensorflow

template <>
struct flowexec::NamedAttr<tensorflow::Padding> : std::true_type {
  static bool Read(std::string_view name, tensorflow::Padding* padding) {
    return GetPaddingFromString(name, padding).ok();
  }
};
