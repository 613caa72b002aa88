// This header has the device that a kernel runs on, which is always the CPU.
#pragma once

#include "flowexec/cc/allocator.h"
#include "flowexec/cc/thread_pool.h"

namespace tensorflow {

class DeviceType {
 public:
  DeviceType(const char* name) : name_(name) {}
  explicit DeviceType(StringPiece name) : name_(name) {}

  const char* type() const { return name_.c_str(); }
  const string& type_string() const { return name_; }
  bool operator==(const DeviceType& other) const { return name_ == other.name_; }
  bool operator!=(const DeviceType& other) const { return name_ != other.name_; }
  friend std::ostream& operator<<(std::ostream& out, const DeviceType& device) {
    return out << device.name_;
  }

 private:
  string name_;
};

class DeviceBase {
 public:
  struct CpuWorkerThreads {
    int num_threads;
    thread::ThreadPool* workers;
  };

  // The device is never deleted, as threads that use it may outlive `main`.
  static DeviceBase* Cpu() {
    static auto* cpu = new DeviceBase();
    return cpu;
  }

  const string& name() const { return name_; }
  const string& device_type() const { return type_.type_string(); }
  const DeviceType& type() const { return type_; }
  Env* env() const { return Env::Default(); }
  Allocator* GetAllocator(AllocatorAttributes) const { return cpu_allocator(); }
  const CpuWorkerThreads* tensorflow_cpu_worker_threads() const { return &threads_; }
  const Eigen::ThreadPoolDevice* eigen_cpu_device() const { return &for_eigen_; }

 private:
  DeviceBase() = default;

  string name_ = "/job:localhost/replica:0/task:0/device:CPU:0";
  DeviceType type_ = DEVICE_CPU;
  CpuWorkerThreads threads_ = {port::MaxParallelism(), thread::ThreadPool::Shared()};
#ifdef FX_WITH_EIGEN
  Eigen::ThreadPoolDevice for_eigen_{threads_.workers->AsEigenThreadPool(), threads_.num_threads};
#else
  Eigen::ThreadPoolDevice for_eigen_;
#endif
};

}  // namespace tensorflow
