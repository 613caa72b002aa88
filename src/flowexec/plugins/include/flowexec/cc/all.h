// The whole C++ API: a layer of headers over the C one. Ops lean on what TensorFlow's headers
// happen to include, so every header under tensorflow/core/ brings in all of this.
#pragma once

#include <cassert>
#include <iostream>
#include <map>
#include <numeric>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "flowexec/cc/common_shape_fns.h"
#include "flowexec/cc/kernel_registration.h"
#include "flowexec/cc/mutex.h"
#include "flowexec/cc/op.h"
#include "flowexec/cc/type_lists.h"
