// This header has CHECK and LOG. Where TensorFlow would end the process, they fail the load or
// step.
#pragma once

#include <atomic>
#include <cstring>
#include <exception>
#include <optional>

#include "flowexec/cc/status.h"

namespace flowexec {

template <typename... Parts>
[[noreturn]] TF_ATTRIBUTE_COLD TF_ATTRIBUTE_NOINLINE void Fail(TF_Code code, Parts... parts) {
  FX_Fatal(code, absl::StrCat(parts...).c_str());
  throw Abandoned();
}

inline void Require(const absl::Status& status) {
  if (!status.ok()) Fail(static_cast<TF_Code>(status.code()), status.message());
}

enum class Severity { kINFO, kWARNING, kERROR, kFATAL, kQFATAL = kFATAL, kDFATAL = kFATAL };

// Collects what is streamed into it, and acts at the end of the statement.
class LogLine {
 public:
  LogLine(Severity severity, const char* file, int line, const std::string& opening = "")
      : severity_(severity) {
    const char* slash = std::strrchr(file, '/');
    text_ << (slash ? slash + 1 : file) << ":" << line << ": " << opening;
  }

  ~LogLine() noexcept(false) {
    if (severity_ != Severity::kFATAL) {
      std::fprintf(stderr, "%s\n", text_.str().c_str());
    } else if (FX_Fatal(TF_INTERNAL, text_.str().c_str()) && !std::uncaught_exceptions()) {
      throw Abandoned();
    }
  }

  std::ostream& stream() { return text_; }

 private:
  Severity severity_;
  std::ostringstream text_;
};

using Complaint = std::optional<std::string>;

inline Complaint Holds(bool condition, const char* source) {
  return condition ? Complaint() : absl::StrCat("Check failed: ", source, " ");
}

inline Complaint HoldsOk(const absl::Status& status, const char* source) {
  return status.ok() ? Complaint() : absl::StrCat("Check failed: ", source, " (", status, ") ");
}

// Ops often compare an unsigned size with an int, which must not give a warning.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-compare"
#define FX_COMPARISON(NAME, op)                                                              \
  template <typename A, typename B>                                                          \
  Complaint Holds##NAME(const A& a, const B& b, const char* source) {                        \
    return a op b ? Complaint() : Text("Check failed: ", source, " (", a, " vs. ", b, ") "); \
  }
FX_COMPARISON(EQ, ==)
FX_COMPARISON(NE, !=)
FX_COMPARISON(LT, <)
FX_COMPARISON(LE, <=)
FX_COMPARISON(GT, >)
FX_COMPARISON(GE, >=)
#undef FX_COMPARISON
#pragma GCC diagnostic pop

// A number is passed by value, as a class's `static const int` may have no address.
template <typename T, std::enable_if_t<std::is_arithmetic_v<T>, bool> = true>
T Operand(T value) {
  return value;
}
template <typename T, std::enable_if_t<!std::is_arithmetic_v<T>, bool> = true>
const T& Operand(const T& value) {
  return value;
}

template <typename Pointer>
Pointer&& NotNull(Pointer&& pointer, const char* source) {
  if (pointer == nullptr) Fail(TF_INTERNAL, "Check failed: ", source, " is null");
  return std::forward<Pointer>(pointer);
}

}  // namespace flowexec

#define LOG(level) ::flowexec::LogLine(::flowexec::Severity::k##level, __FILE__, __LINE__).stream()
#define VLOG_IS_ON(level) false
#define VLOG(level) while (false) LOG(INFO)
#define DVLOG VLOG
#define LOG_FIRST_N(level, count)                                                       \
  LOG_IF(level, ([]() -> auto& { static ::std::atomic<int64_t> seen{0}; return seen; }()++ < (count)))
#define LOG_IF(level, condition) \
  for (bool fx_logs = static_cast<bool>(condition); fx_logs; fx_logs = false) LOG(level)

// This is a loop that runs at most once, since an `if` would capture a following `else`.
#define FX_CHECK(complaint)                                               \
  for (auto fx_complaint = complaint; fx_complaint; fx_complaint.reset()) \
  ::flowexec::LogLine(::flowexec::Severity::kFATAL, __FILE__, __LINE__, *fx_complaint).stream()

#define CHECK(...) FX_CHECK(::flowexec::Holds(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__))
#define CHECK_OK(...) FX_CHECK(::flowexec::HoldsOk((__VA_ARGS__), #__VA_ARGS__))
#define FX_COMPARE(holds, a, b, source) \
  FX_CHECK(::flowexec::holds(::flowexec::Operand(a), ::flowexec::Operand(b), source))
#define CHECK_EQ(a, b) FX_COMPARE(HoldsEQ, (a), (b), #a " == " #b)
#define CHECK_NE(a, b) FX_COMPARE(HoldsNE, (a), (b), #a " != " #b)
#define CHECK_LT(a, b) FX_COMPARE(HoldsLT, (a), (b), #a " < " #b)
#define CHECK_LE(a, b) FX_COMPARE(HoldsLE, (a), (b), #a " <= " #b)
#define CHECK_GT(a, b) FX_COMPARE(HoldsGT, (a), (b), #a " > " #b)
#define CHECK_GE(a, b) FX_COMPARE(HoldsGE, (a), (b), #a " >= " #b)
#define CHECK_STREQ(a, b) CHECK_EQ(::std::string_view(a), ::std::string_view(b))
#define CHECK_NOTNULL(pointer) ::flowexec::NotNull((pointer), #pointer)
#define TF_CHECK_OK CHECK_OK
#define TF_QCHECK_OK CHECK_OK
#define QCHECK CHECK
#define QCHECK_EQ CHECK_EQ
#define QCHECK_NE CHECK_NE
#define QCHECK_LT CHECK_LT
#define QCHECK_LE CHECK_LE
#define QCHECK_GT CHECK_GT
#define QCHECK_GE CHECK_GE

#ifdef NDEBUG
#define FX_IF_DEBUGGING while (false)
#else
#define FX_IF_DEBUGGING
#endif
#define DCHECK FX_IF_DEBUGGING CHECK
#define DCHECK_EQ FX_IF_DEBUGGING CHECK_EQ
#define DCHECK_NE FX_IF_DEBUGGING CHECK_NE
#define DCHECK_LT FX_IF_DEBUGGING CHECK_LT
#define DCHECK_LE FX_IF_DEBUGGING CHECK_LE
#define DCHECK_GT FX_IF_DEBUGGING CHECK_GT
#define DCHECK_GE FX_IF_DEBUGGING CHECK_GE
#define DCHECK_OK FX_IF_DEBUGGING CHECK_OK
#define TF_DCHECK_OK DCHECK_OK
#define DLOG FX_IF_DEBUGGING LOG
