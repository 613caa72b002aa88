/* The runtime that is linked into every op library.
 *
 * Each library has its own copy, and exports only its entry points, `flowexec_*`. So libraries cannot
 * meet each other's TF_* functions, or those of a real TensorFlow in the process.
 *
 * The parts are compiled as one unit, to keep their names private. Each uses only those above it.
 * All state starts out static, as the library's initialisers may be the first code to run. */

#define _GNU_SOURCE
#include <errno.h>
#include <fenv.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

#include "flowexec/extensions.h"

#include "status.c"
#include "registrations.c"
#include "calls.c"
#include "pools.c"
#include "failures.c"
#include "tasks.c"
#include "dtypes.c"
#include "buffers.c"
#include "tensors.c"
#include "outputs.c"
#include "construction.c"
#include "compute.c"
#include "shapes.c"
#include "python.c"
#include "conversions.c"
#include "host.c"
#include "scripts.c"
