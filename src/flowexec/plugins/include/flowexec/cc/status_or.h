// This header has StatusOr, which holds a value or the status that says why there is none.
#pragma once

#include "flowexec/cc/checks.h"

namespace absl {

template <typename T>
class StatusOr {
  template <typename From>
  static constexpr bool kIsValue = std::is_convertible_v<From, T> &&
                                   !std::is_same_v<std::decay_t<From>, Status> &&
                                   !std::is_same_v<std::decay_t<From>, StatusOr>;

 public:
  using value_type = T;

  explicit StatusOr() : status_(UnknownError("")) {}
  StatusOr(Status status)
      : status_(status.ok() ? InternalError("a StatusOr was made from OK") : std::move(status)) {}
  template <typename From = T, typename = std::enable_if_t<kIsValue<From>>>
  StatusOr(From&& value) : value_(std::in_place, std::forward<From>(value)) {}
  template <typename Other, typename = std::enable_if_t<!std::is_same_v<Other, T> && kIsValue<Other>>>
  StatusOr(StatusOr<Other> other) : status_(other.status()) {
    if (ok()) value_.emplace(*std::move(other));
  }

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }
  void IgnoreError() const {}

  // Asking for a value that is missing fails the step with the status.
#define FX_GETTER(name)                                                   \
  T& name() & { return flowexec::Require(status_), *value_; }             \
  const T& name() const& { return flowexec::Require(status_), *value_; }  \
  T&& name() && { return flowexec::Require(status_), *std::move(value_); }
  FX_GETTER(value)
  FX_GETTER(ValueOrDie)
  FX_GETTER(operator*)
#undef FX_GETTER
  T ConsumeValueOrDie() { return std::move(value()); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }
  template <typename Other>
  T value_or(Other&& other) const {
    return value_.value_or(std::forward<Other>(other));
  }

 private:
  Status status_;
  std::optional<T> value_;
};

}  // namespace absl

namespace tensorflow {
using absl::StatusOr;
}

#define FX_ASSIGN_OR(held, target, result, otherwise) \
  auto held = (result);                               \
  if (TF_PREDICT_FALSE(!held.ok())) otherwise;        \
  target = *std::move(held)

#define FX_ASSIGN_OR_RETURN(held, target, result) \
  FX_ASSIGN_OR(held, target, result, return held.status())
#define TF_ASSIGN_OR_RETURN(target, ...) \
  FX_ASSIGN_OR_RETURN(FX_UNIQUE_NAME(fx_result_), target, (__VA_ARGS__))

#define FX_ASSIGN_OR_FAIL(held, target, ctx, result) \
  FX_ASSIGN_OR(held, target, result, return (ctx)->SetStatus(held.status()))
#define OP_REQUIRES_VALUE(target, ctx, ...) \
  FX_ASSIGN_OR_FAIL(FX_UNIQUE_NAME(fx_result_), target, ctx, (__VA_ARGS__))
