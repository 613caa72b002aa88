// The lock with which a kernel guards state that concurrent steps share.
#pragma once

#include <condition_variable>
#include <mutex>

namespace tensorflow {
using condition_variable = std::condition_variable;
using mutex = std::mutex;
using mutex_lock = std::unique_lock<std::mutex>;
}  // namespace tensorflow
