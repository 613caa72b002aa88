// The work of the ops that test threads: y = 2 * x, in pieces that can meet, wait and fail.
#pragma once

#include "support.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/util/work_sharder.h"

using namespace tensorflow;

// `how` says how the work is spread. No piece goes on until `meet` threads have each begun one,
// and then all wait at `gate`. `act` is then done on the thread that `actor` names.
#define DOUBLING_OP(name)                                                                    \
  REGISTER_OP(name).Input("x: int64").Output("y: int64").Output("threads: int64")            \
      .Attr("how: string").Attr("meet: int = 1").Attr("gate: int = -1")                      \
      .Attr("act: string = ''").Attr("actor: {'caller', 'helper'} = 'helper'")

constexpr int64 kCostly = 1'000'000;

struct Settings {
  explicit Settings(OpKernelConstruction* ctx) {
    for (auto [name, text] : {std::pair{"how", &how}, {"act", &act}, {"actor", &actor}}) {
      TF_CHECK_OK(ctx->GetAttr(name, text));
    }
    TF_CHECK_OK(ctx->GetAttr("meet", &meet));
    TF_CHECK_OK(ctx->GetAttr("gate", &gate));
  }
  string how, act, actor;
  int meet, gate;
};

class Doubling {
 public:
  Doubling(OpKernelContext* ctx, const Settings& settings)
      : size(ctx->input(0).NumElements()), ctx_(ctx), settings_(settings) {
    TF_CHECK_OK(ctx->allocate_output(0, ctx->input(0).shape(), &y_));
    y_->flat<int64>().setZero();
  }
  // Unwinding must not get here while a piece is using this.
  ~Doubling() {
    if (!IsIdle()) std::abort();
  }
  bool IsIdle() const { return running_ == 0; }

  void operator()(int64 begin, int64 end) {
    ++running_;
    const std::shared_ptr<void> on_exit(nullptr, [this](void*) { --running_; });
    Meet();
    if (settings_.gate >= 0) wait_at(settings_.gate, 'a');
    if (!settings_.act.empty()) ActOrLinger();
    for (; begin < end; ++begin) y_->flat<int64>()(begin) += 2 * ctx_->input(0).flat<int64>()(begin);
  }

  void Finish() { ctx_->set_output(1, Tensor(static_cast<int64>(threads_.size()))); }

  const int64 size;

 private:
  void Meet() {
    mutex_lock lock(mutex_);
    threads_.insert(std::this_thread::get_id());
    changed_.notify_all();
    const auto have_met = [this] { return static_cast<int>(threads_.size()) >= settings_.meet; };
    CHECK(changed_.wait_for(lock, std::chrono::seconds(60), have_met)) << "too few threads came";
  }

  void ActOrLinger() {
    if ((std::this_thread::get_id() == caller_) != (settings_.actor == "caller")) {
      while (!has_acted_) std::this_thread::yield();
      for (int turn = 0; turn < 2000; ++turn) std::this_thread::yield();
      return;
    }
    has_acted_ = true;
    const string& act = settings_.act;
    if (act == "throw") throw std::runtime_error("thrown by a piece");
    if (act == "throw from libstdc++") (void)string().substr(1);
    if (act == "stray") ctx_->input(0).flat<int64>()(size);
    CHECK(act != "check") << "in a piece";
    OP_REQUIRES(ctx_, act != "require", errors::DataLoss("required by a piece"));
  }

  OpKernelContext* ctx_;
  const Settings& settings_;
  Tensor* y_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::set<std::thread::id> threads_;
  std::atomic<int> running_{0};
  std::atomic<bool> has_acted_{false};
  mutex mutex_;
  condition_variable changed_;
};

// A sync kernel that has `spread` share out its work.
template <void (*spread)(OpKernelContext*, const string& how, Doubling&)>
class DoublingOp : public OpKernel {
 public:
  explicit DoublingOp(OpKernelConstruction* ctx) : OpKernel(ctx), settings_(ctx) {}
  void Compute(OpKernelContext* ctx) override {
    Doubling work(ctx, settings_);
    spread(ctx, settings_.how, work);
    work.Finish();
  }

 private:
  Settings settings_;
};
