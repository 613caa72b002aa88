#include "flowexec/cc/checks.h"
