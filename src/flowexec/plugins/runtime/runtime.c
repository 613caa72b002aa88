/* This is the runtime that is linked into every op library. In these files, the *host* is
 * flowexec's Python side, and the *library* is the user's code.
 *
 * Each library has its own copy, and exports only its entry points, `flowexec_*`. So its TF_*
 * functions cannot clash with another library's, or with those of a real TensorFlow.
 *
 * The parts are compiled as one unit, to keep their names private. Each uses only those above
 * it. All state is initialised statically, as the library's initialisers may be the first code
 * to run. */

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
