// This is the core of the C++ API, which is a layer of headers over the C API. Ops rely on what
// TensorFlow's headers happen to include, so every header under tensorflow/core/ includes all of
// it.
#pragma once

#if __cplusplus < 201703L
#error "flowexec's C++ API needs C++17: pass -std=c++17, and no older -std flag"
#else

#include <unistd.h>

#include <bitset>
#include <cassert>
#include <chrono>
#include <climits>
#include <iomanip>
#include <iostream>
#include <list>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <variant>

#include "flowexec/cc/common_shape_fns.h"
#include "flowexec/cc/kernel_registration.h"
#include "flowexec/cc/op.h"
#include "flowexec/cc/status_or.h"
#include "flowexec/cc/string_utils.h"
#include "flowexec/cc/synchronization.h"
#include "flowexec/cc/type_lists.h"
#include "flowexec/cc/version.h"

#endif
