#include "flowexec/cc/version.h"
