// This header has Status, under Abseil's and TensorFlow's names, and the functions that make one.
#pragma once

#include <memory>

#include "flowexec/cc/macros.h"
#include "flowexec/cc/strings.h"
#include "flowexec/extensions.h"

// Calls m(Name, CONSTANT) for each error code.
#define FX_FOR_EACH_ERROR(m)                                                          \
  m(Cancelled, CANCELLED) m(Unknown, UNKNOWN) m(InvalidArgument, INVALID_ARGUMENT)    \
  m(DeadlineExceeded, DEADLINE_EXCEEDED) m(NotFound, NOT_FOUND)                       \
  m(AlreadyExists, ALREADY_EXISTS) m(PermissionDenied, PERMISSION_DENIED)             \
  m(ResourceExhausted, RESOURCE_EXHAUSTED) m(FailedPrecondition, FAILED_PRECONDITION) \
  m(Aborted, ABORTED) m(OutOfRange, OUT_OF_RANGE) m(Unimplemented, UNIMPLEMENTED)     \
  m(Internal, INTERNAL) m(Unavailable, UNAVAILABLE) m(DataLoss, DATA_LOSS)            \
  m(Unauthenticated, UNAUTHENTICATED)

namespace absl {

enum class StatusCode {
  kOk = TF_OK,
#define FX_CODE(Name, CONSTANT) k##Name = TF_##CONSTANT,
  FX_FOR_EACH_ERROR(FX_CODE)
#undef FX_CODE
};

class Status {
 public:
  Status() = default;
  Status(StatusCode code, string_view message) : code_(code), message_(ok() ? "" : message) {}
  static Status OK() { return {}; }

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  int raw_code() const { return static_cast<int>(code_); }
  const std::string& message() const { return message_; }
  const std::string& error_message() const { return message_; }
  void IgnoreError() const {}
  // Keeps the first failure.
  void Update(const Status& other) {
    if (ok()) *this = other;
  }

  std::string ToString() const {
#define FX_SHOW(Name, CONSTANT) \
  if (code_ == StatusCode::k##Name) return #CONSTANT ": " + message_;
    FX_FOR_EACH_ERROR(FX_SHOW)
#undef FX_SHOW
    return ok() ? "OK" : message_;
  }

  bool operator==(const Status& other) const {
    return code_ == other.code_ && message_ == other.message_;
  }
  bool operator!=(const Status& other) const { return !(*this == other); }
  friend std::ostream& operator<<(std::ostream& out, const Status& status) {
    return out << status.ToString();
  }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

inline Status OkStatus() { return {}; }

#define FX_FUNCTIONS(Name, CONSTANT)                                                        \
  inline Status Name##Error(string_view message) { return {StatusCode::k##Name, message}; } \
  inline bool Is##Name(const Status& status) { return status.code() == StatusCode::k##Name; }
FX_FOR_EACH_ERROR(FX_FUNCTIONS)
#undef FX_FUNCTIONS

}  // namespace absl

namespace tensorflow {

using absl::OkStatus;
using absl::Status;

namespace error {
using Code = absl::StatusCode;
inline constexpr Code OK = Code::kOk;
#define FX_CODE(Name, CONSTANT) inline constexpr Code CONSTANT = Code::k##Name;
FX_FOR_EACH_ERROR(FX_CODE)
#undef FX_CODE
}  // namespace error

namespace errors {
using error::Code;
using error::OK;

#define FX_FUNCTIONS(Name, CONSTANT)                  \
  using absl::Is##Name;                               \
  template <typename... Parts>                        \
  Status Name(Parts... parts) {                       \
    return absl::Name##Error(absl::StrCat(parts...)); \
  }
FX_FOR_EACH_ERROR(FX_FUNCTIONS)
#undef FX_FUNCTIONS

template <typename... Parts>
void AppendToMessage(Status* status, Parts... parts) {
  *status = {status->code(), absl::StrCat(status->message(), "\n\t", parts...)};
}
}  // namespace errors

}  // namespace tensorflow

namespace tsl {
using namespace tensorflow;
}

namespace flowexec {

inline void Export(const absl::Status& from, TF_Status* to) {
  TF_SetStatus(to, static_cast<TF_Code>(from.code()), from.message().c_str());
}

// This owns a TF_Status to pass to the C API.
class CStatus {
 public:
  CStatus() = default;
  explicit CStatus(const absl::Status& status) { Export(status, *this); }
  operator TF_Status*() const { return status_.get(); }
  absl::Status Import() const {
    return {static_cast<absl::StatusCode>(TF_GetCode(*this)), TF_Message(*this)};
  }

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_{TF_NewStatus(), TF_DeleteStatus};
};

}  // namespace flowexec

#define TF_RETURN_IF_ERROR(...)                                                      \
  do {                                                                               \
    if (::absl::Status fx_status = (__VA_ARGS__); !fx_status.ok()) return fx_status; \
  } while (false)

#define TF_RETURN_WITH_CONTEXT_IF_ERROR(status, ...)                  \
  do {                                                                \
    if (::absl::Status fx_status = (status); !fx_status.ok()) {       \
      ::tensorflow::errors::AppendToMessage(&fx_status, __VA_ARGS__); \
      return fx_status;                                               \
    }                                                                 \
  } while (false)
